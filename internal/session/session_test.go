package session

import (
	"sync"
	"testing"

	"torchtpu-go/internal/abi"
	bt "torchtpu-go/internal/backendtest"
)

func TestEachTierIsNamed(t *testing.T) {
	c := newClient(t)
	x := c.put(bt.Random(1, 2, 3))
	for _, step := range []struct {
		schema string
		args   []any
		want   int
	}{
		{addSchema, []any{x, 1.5, 1}, abi.Done},
		{mmSchema, []any{x, x}, abi.Rejected},
		{"aten::without_a_rule(Tensor self) -> Tensor", []any{x}, abi.NeedsTrace},
		{addSchema, []any{x.as(4, x.sizes, x.strides), 1.5, 1}, abi.Failed},
	} {
		if got, _ := c.send(abi.Call, c.op(step.schema), encode(step.args...), nil); got != step.want {
			t.Errorf("%s gave status %d, want %d", step.schema, got, step.want)
		}
	}
}

func TestAPanicBecomesAnErrorAndFreesTheLock(t *testing.T) {
	c := newClient(t)
	add := c.op(addSchema)
	for _, words := range []message{plain(3, abi.Tensor), encode(view{handle: 1 << 20}, 1, 1)} {
		if status, _ := c.send(abi.Call, add, words, nil); status != abi.Failed {
			t.Errorf("a broken request gave status %d", status)
		}
	}
	x := bt.Random(1, 4)
	bt.RequireClose(t, c.get(c.put(x)), x)
}

func TestThreadsShareADevice(t *testing.T) {
	c := newClient(t)
	start := c.put(bt.Array{Dims: []int{2}, Values: []float32{0, 1}})
	results := make([]bt.Array, 4)
	var threads sync.WaitGroup
	for thread := range results {
		threads.Add(1)
		go func() {
			defer threads.Done()
			x := c.call(addSchema, start, 0, 1)
			for range 100 {
				next := c.call(addSchema, x, thread, 1)
				c.backend.Locked(func() { c.ops.Storages.Remove(x.handle) })
				x = next
			}
			results[thread] = c.get(x)
		}()
	}
	threads.Wait()
	for thread, got := range results {
		bt.RequireClose(t, got, bt.Array{Dims: []int{2}, Values: []float32{float32(100 * thread), float32(100*thread + 1)}})
	}
}
