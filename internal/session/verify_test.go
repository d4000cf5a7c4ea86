package session

import (
	"strings"
	"testing"

	"torchtpu-go/internal/abi"
	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tape"
)

func newVerifyingClient(t *testing.T) client {
	host := bt.Host(t)
	host.Environment = map[string]string{"TORCH_TPU_VERIFY": "1"}
	session, err := Start(host)
	bt.Must(t, err)
	return client{TB: t, Session: session}
}

func (c client) requireFailure(verb int, op int, m message, want string) {
	c.Helper()
	status, reply := c.send(verb, op, m, nil)
	if status != abi.Failed {
		c.Fatalf("the status is %d", status)
	}
	reply.Int()
	if !strings.Contains(reply.Text(), want) {
		c.Errorf("the error does not mention %q", want)
	}
}

func TestVerifyingFindsAnExecutableWhoseKeyLacksTheRoles(t *testing.T) {
	c := newVerifyingClient(t)
	d, x := c.backend.Streams[0], c.put(bt.Array{Values: []float32{8}})
	var b kernel.Builder
	scalar := hlo.Type{DType: hlo.Float32}
	original := b.Kernel(b.Input(kernel.Operand, scalar).Sub(b.Input(kernel.Number, scalar)))
	swapped := *original
	swapped.Roles = []kernel.Role{kernel.Number, kernel.Operand}
	record := func(k *kernel.Kernel) {
		d.Record(k, []*tape.Value{c.ops.Storages.Get(x.handle).Value()}, []uint64{0})[0].Retain()
	}
	for range 2 {
		record(original)
		c.must(abi.Synchronize, 0, plain(), nil)
	}
	record(&swapped)
	c.requireFailure(abi.Synchronize, 0, plain(), "cached executable")
}
