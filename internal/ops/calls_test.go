package ops

import (
	"math"
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// caller records calls on one matrix, and runs nothing.
type caller struct {
	*Dispatcher
	trace
	handle int
	places []int
}

func newCaller(verifies bool) *caller {
	c := &caller{Dispatcher: New(verifies), trace: trace{Unrun: Unrun{tape.New()}}}
	c.handle, c.PrecisionOf = c.Storages.Add(tensor.NewStorage(c.Tape, 64)), func(int) *hlo.Precision { return new(hlo.Precision) }
	return c
}

// matrix gives the words of a view of it for the next call, and number those of a float.
func (c *caller) matrix(offset int) []int {
	c.places = append(c.places, c.handle, offset, 0)
	return []int{abi.Tensor, aten.CodeOf(hlo.Float32), 4, 0, 0, 2, 2, 2, 2, 2, 1}
}

func number(x float64) []int { return []int{abi.Float, int(math.Float64bits(x))} }

func (c *caller) call(schema string, args ...[]int) error {
	var reply wire.Reply
	_ = c.Define(schema, &reply)
	request := wire.Request{Op: reply.Words[0], DefaultDType: aten.CodeOf(hlo.Float32), Words: append([]int{len(args)}, slices.Concat(args...)...)}
	request.Places, c.places = c.places, nil
	return fault.Catch(func() {
		if _, err := c.Call(&request, &c.trace, &wire.Reply{}, nil); err != nil {
			panic(err)
		}
	})
}

func (c *caller) add(x, y []int, alpha int) error {
	return c.call("aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor", x, y, []int{abi.Int, alpha})
}

func TestCallsThatDifferOnlyInTheirSlotsShareAnEntry(t *testing.T) {
	c := newCaller(false)
	for step := range 4 {
		if err := c.add(c.matrix(step), number(float64(step)/2), 1); err != nil || len(c.calls.byKey) != 1 {
			t.Errorf("got %v and %d entries", err, len(c.calls.byKey))
		}
	}
}

func TestASettingIsPartOfAnEntry(t *testing.T) {
	c := newCaller(false)
	for _, precision := range []hlo.Precision{0, 0, 0, hlo.Highest} {
		c.PrecisionOf = func(int) *hlo.Precision { return &precision }
		if err := c.call("aten::mm(Tensor self, Tensor mat2) -> Tensor", c.matrix(0), c.matrix(0)); err != nil || c.calls.last.args.Precision != precision {
			t.Errorf("a call at precision %v gave %v, and took the entry for %v", precision, err, c.calls.last.args.Precision)
		}
	}
}

func TestTheCacheStartsAgainWhenItIsFull(t *testing.T) {
	c := newCaller(false)
	_ = c.add(c.matrix(0), number(1.5), 1)
	c.calls.words = maxCachedWords + 1
	if err := c.add(c.matrix(0), c.matrix(0), 1); err != nil || len(c.calls.byKey) != 1 {
		t.Errorf("got %v and %d entries", err, len(c.calls.byKey))
	}
}

func TestVerifyingFindsAnEntryThatIsNotItsCall(t *testing.T) {
	for i, spoil := range []func(c *caller, other *cachedCall){
		func(c *caller, _ *cachedCall) { c.calls.last.args.Values[0].View.Neg = true },
		func(c *caller, other *cachedCall) { c.calls.last.lowerings[0].template = other.lowerings[0].template },
		func(c *caller, other *cachedCall) {
			c.lowerings.Put(c.tiers.key, lowering{template: other.lowerings[0].template})
		},
	} {
		c := newCaller(true)
		_ = c.add(c.matrix(0), c.matrix(0), 1)
		other := c.calls.last
		_ = c.add(c.matrix(0), number(1.5), 1)
		spoil(c, other)
		want := []string{"cached decoding of aten::add", "cached kernel for aten::add"}[min(i, 1)]
		if err := c.add(c.matrix(0), number(1.5), 1); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("case %d gave %v", i, err)
		}
	}
}
