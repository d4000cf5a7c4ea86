package dispatch

import (
	"math"
	"testing"

	"torchtpu-go/internal/aten"
	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// client stands in for the shim, with float32 tensors.
type client struct {
	testing.TB
	*Engine
	trace int
}

type view struct {
	handle, offset int
	sizes, strides []int
}

func (v view) as(offset int, sizes, strides []int) view {
	return view{v.handle, offset, sizes, strides}
}

func (v view) reshaped(sizes ...int) view { return v.as(0, sizes, tensor.ContiguousStrides(sizes)) }

func newClient(t testing.TB) client {
	engine, err := Start(bt.Host(t))
	bt.Must(t, err)
	return client{TB: t, Engine: engine}
}

func encode(values ...any) []int {
	var r Reply
	r.add(len(values))
	for _, value := range values {
		switch value := value.(type) {
		case nil:
			r.add(TagNone)
		case bool:
			r.add(TagBool, aten.BoolArg(value).Int)
		case int:
			r.add(TagInt, value)
		case float64:
			r.add(TagFloat, int(math.Float64bits(value)))
		case []int:
			r.add(TagInts)
			r.addInts(value)
		case view:
			r.add(TagTensor, value.handle, aten.CodeOf(hlo.Float32), 4, 0, 0, 0, value.offset)
			r.addInts(value.sizes)
			r.addInts(value.strides)
		}
	}
	return r.Words
}

func (c client) send(verb Verb, op int, words []int, data []byte) (Status, *decoder) {
	var reply Reply
	c.Serve(&Request{
		Verb: verb, Op: op, Trace: c.trace, Words: words, DefaultDType: aten.CodeOf(hlo.Float32), Generator: &device.Generator{},
		Data: func(int) []byte { return data }, Interrupted: func() bool { return false },
		Passes: func() (int, int) { return 6, 3 },
	}, &reply)
	return reply.Status, &decoder{words: reply.Words}
}

func (c client) must(verb Verb, op int, words []int, data []byte) *decoder {
	status, reply := c.send(verb, op, words, data)
	if status != Done {
		c.Fatalf("verb %d gave status %d and %v", verb, status, reply.words)
	}
	return reply
}

func (c client) op(schema string) int {
	var text Reply
	text.addText(schema)
	return c.must(Define, 0, text.Words, nil).int()
}

func nextTensor(reply *decoder) view {
	return view{handle: reply.take(4)[1], sizes: reply.ints(), strides: reply.ints()}
}

// call returns an op's first result.
func (c client) call(schema string, args ...any) view {
	return nextTensor(c.must(Call, c.op(schema), encode(args...), nil))
}

func (c client) put(a bt.Array) view {
	v := view{handle: c.must(Allocate, 0, []int{4 * len(a.Values)}, nil).int()}.reshaped(a.Dims...)
	c.must(Upload, 0, encode(v), bt.Bytes(a.Values))
	return v
}

func (c client) get(v view) bt.Array {
	data := make([]byte, 4*hlo.Product(v.sizes))
	c.must(Download, 0, encode(v), data)
	return bt.Array{Dims: v.sizes, Values: bt.Floats(data)}
}

const (
	addSchema = "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"
	mmSchema  = "aten::mm(Tensor self, Tensor mat2) -> Tensor"
)
