package dispatch

import (
	"slices"
	"strings"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

func newVerifyingClient(t *testing.T) client {
	host := bt.Host(t)
	host.Environment = map[string]string{"TORCH_TPU_VERIFY": "1"}
	engine, err := Start(host)
	bt.Must(t, err)
	return client{TB: t, Engine: engine}
}

func (c client) requireFailure(verb Verb, op int, words []int, want string) {
	c.Helper()
	status, reply := c.send(verb, op, words, nil)
	if status != Failed {
		c.Fatalf("the status is %d", status)
	}
	reply.int()
	if !strings.Contains(reply.text(), want) {
		c.Errorf("the error does not mention %q", want)
	}
}

func TestVerifyingFindsALoweringUnderAnotherKey(t *testing.T) {
	c := newVerifyingClient(t)
	x := c.put(bt.Random(1, 3))
	c.call(addSchema, x, 1.5, 1)
	key := slices.Clone(c.tiers.key)
	c.call(addSchema, x, 2.5, 1)
	c.call(addSchema, x, 1.5, 2)
	scaled, _ := c.tiers.lowerings.Get(c.tiers.key)
	c.tiers.lowerings.Put(key, scaled)
	c.requireFailure(Call, c.op(addSchema), encode(x, 1.5, 1), "cached kernel for aten::add")
}

func TestVerifyingFindsAnExecutableWhoseKeyLacksTheRoles(t *testing.T) {
	c := newVerifyingClient(t)
	d, x := c.runtime.Devices[0], c.put(bt.Array{Values: []float32{8}})
	var b graph.KernelBuilder
	scalar := hlo.Type{DType: hlo.Float32}
	kernel := b.Kernel(b.Input(graph.Operand, scalar).Sub(b.Input(graph.Number, scalar)))
	swapped := *kernel
	swapped.Roles = []graph.Role{graph.Number, graph.Operand}
	record := func(k *graph.Kernel) {
		d.Record(k, []*graph.Value{c.storages.get(x.handle).Value()}, []uint64{0})[0].Retain()
	}
	for range 2 {
		record(kernel)
		c.must(Synchronize, 0, nil, nil)
	}
	record(&swapped)
	c.requireFailure(Synchronize, 0, nil, "cached executable")
}

func TestAPanicOfAnObserverLosesNoWork(t *testing.T) {
	c := newClient(t)
	c.runtime.Observe = func(device.Launched) { panic("broken") }
	sum := c.call(addSchema, c.put(bt.Array{Dims: []int{2}, Values: []float32{1, 2}}), 1, 1)
	c.requireFailure(Synchronize, 0, nil, "broken")
	bt.RequireClose(t, c.get(sum), bt.Array{Dims: []int{2}, Values: []float32{2, 3}})
}
