package session

import (
	"testing"

	"torchtpu-go/internal/abi"
	bt "torchtpu-go/internal/backendtest"
)

func TestACachedCallTakesTheOffsetsAndNumbersOfEachCall(t *testing.T) {
	c := newClient(t)
	for step := range 4 {
		first := float32(10 * step)
		x := c.put(bt.Array{Dims: []int{5}, Values: []float32{first, first + 1, first + 2, first + 3, first + 4}})
		sum := c.call(addSchema, x.as(step, []int{2}, []int{1}), float64(step)/2, 1)
		want := first + 1.5*float32(step)
		bt.RequireClose(t, c.get(sum), bt.Array{Dims: []int{2}, Values: []float32{want, want + 1}})
	}
}

func TestACachedCallIsNotTakenForANearCopy(t *testing.T) {
	c := newClient(t)
	x := c.put(bt.Array{Dims: []int{2, 2}, Values: []float32{1, 2, 3, 4}})
	copies := []struct {
		args []any
		want []float32
	}{
		{[]any{x, x, 1}, []float32{2, 4, 6, 8}},
		{[]any{x, x, 2}, []float32{3, 6, 9, 12}},
		{[]any{x, x, 0.5}, []float32{1.5, 3, 4.5, 6}},
		{[]any{x, x.as(0, []int{2, 2}, []int{1, 2}), 1}, []float32{2, 5, 5, 8}},
		{[]any{x, x.as(0, []int{2, 2}, []int{0, 1}), 1}, []float32{2, 4, 4, 6}},
		{[]any{x, x.as(0, []int{2, 1}, []int{2, 1}), 1}, []float32{2, 3, 6, 7}},
		{[]any{x, 1, 1}, []float32{2, 3, 4, 5}},
		{[]any{x, true, 1}, []float32{2, 3, 4, 5}},
	}
	// Each copy follows each other one, and there are more of them than a cached call has followers.
	for _, first := range copies {
		for _, second := range copies {
			c.call(addSchema, first.args...)
			bt.RequireClose(t, c.get(c.call(addSchema, second.args...)), bt.Array{Dims: []int{2, 2}, Values: second.want})
		}
	}
}

func TestACachedCallIsStillHeldWithinItsStorage(t *testing.T) {
	c := newClient(t)
	x := c.put(bt.Random(1, 4))
	for range 3 {
		c.call(addSchema, x.as(2, []int{2}, []int{1}), 1.5, 1)
	}
	c.requireFailure(abi.Call, c.op(addSchema), encode(x.as(3, []int{2}, []int{1}), 1.5, 1), "bytes of storage")
}
