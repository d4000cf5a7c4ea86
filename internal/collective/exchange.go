package collective

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Primitive is a way of moving data between ranks.
type Primitive int

const (
	AllReduce     Primitive = abi.AllReduce
	AllGather     Primitive = abi.AllGather
	ReduceScatter Primitive = abi.ReduceScatter
	AllToAll      Primitive = abi.AllToAll
	Broadcast     Primitive = abi.Broadcast
	Send          Primitive = abi.Send
	Receive       Primitive = abi.Receive
	// Compare is a maximum of Int64 that never meets the primitives above, so ranks may wait in both at once.
	Compare Primitive = abi.Compare
	// These two take the name of a flag that all ranks see. The second gives a byte that is one if any has raised it.
	RaiseFlag Primitive = abi.RaiseFlag
	CheckFlag Primitive = abi.CheckFlag
)

// exchange is one primitive on one type. It is the kernel.Collective of its kernel.
type exchange struct {
	*Group
	name      string
	primitive Primitive
	argument  int
	from, to  hlo.Type
}

func (e *exchange) isBetweenTwo() bool { return e.primitive == Send || e.primitive == Receive }

// Devices is in the order of the ids, since libtpu refuses a program whose first device is not the corner of its chips.
func (e *exchange) Devices() []int { return slices.Sorted(slices.Values(e.members())) }

// replicas maps the ranks to that order.
func (e *exchange) replicas() (group hlo.Replicas) {
	if e.IsOnHost && !e.IsAlone {
		// The ranks may share an id, and no program runs.
		return hlo.Range(0, len(e.members()))
	}
	devices := e.Devices()
	for _, device := range e.members() {
		group = append(group, slices.Index(devices, device))
	}
	return group
}

// members returns the device of each rank that takes part, a sender's first.
func (e *exchange) members() []int {
	switch e.primitive {
	case Send:
		return []int{e.devices[e.Rank], e.devices[e.argument]}
	case Receive:
		return []int{e.devices[e.argument], e.devices[e.Rank]}
	}
	return e.devices
}

func (e *exchange) RunsOnHost() bool { return e.IsOnHost }

// Failed names the collective in an error, and keeps its group from further use.
func (e *exchange) Failed(err error) error {
	if err == nil {
		return nil
	}
	err = fault.New(fault.Distributed, "%s of %v failed on rank %d of %d: %v.%s", e.name, e.from, e.Rank, e.Size, err, fault.See("a-collective-fails"))
	if first := e.note(err); first != err {
		return fault.New(fault.Distributed, "%s was not tried, since its group has failed: %v", e.name, first)
	}
	return err
}

func (e *exchange) transfer(primitive Primitive, argument int, dtype hlo.DType, input, output []byte) error {
	if err := e.note(nil); err != nil {
		return err
	}
	if err := e.peers.Exchange(primitive, argument, dtype, input, output); err != nil {
		return fmt.Errorf("a rank has died, or did not reach it within %v (%w)", e.timeout, err)
	}
	return nil
}

func (e *exchange) sendLater(data []byte) {
	e.inBackground(e.argument, func() error { return e.Failed(e.transfer(Send, e.argument, hlo.Uint8, data, nil)) })
}

func (e *exchange) Run(input, output []byte) error {
	dtype := hlo.Uint8
	switch {
	case e.IsAlone:
		for rest := output; len(rest) > 0; {
			rest = rest[copy(rest, input):]
		}
		return nil
	case e.primitive == Send:
		e.sendLater(slices.Clone(input))
		return e.Failed(e.note(nil))
	case e.primitive == AllReduce || e.primitive == ReduceScatter:
		dtype = e.from.DType
	}
	return e.Failed(e.transfer(e.primitive, e.argument, dtype, input, output))
}

// kernel builds the exchange in StableHLO. Its text and its key are the same on every rank.
func (e *exchange) kernel() *kernel.Kernel {
	b := kernel.Builder{Label: kernel.Label{Name: e.name}, Collective: e}
	if e.isBetweenTwo() {
		b.Label.Name = "send and recv"
	}
	x, group := b.Input(kernel.Operand, e.from), e.replicas()
	// A gather and a reduction keep the array's own first dimension. A TPU would copy the array to give it a new one.
	switch e.primitive {
	case AllReduce:
		x = x.AllReduce(group, Reduction(e.argument).combiner())
	case ReduceScatter:
		if x.Rank() == 0 || x.Dim(0)%e.Size != 0 || x.Dim(0) == e.Size {
			x = x.Flatten()
		}
		x = x.ReduceScatter(group, Reduction(e.argument).combiner())
	case AllGather:
		if x.Rank() == 0 || x.Dim(0) == 1 {
			x = x.Flatten()
		}
		x = asWords(x, func(words hlo.Value) hlo.Value { return words.AllGather(group) })
	case AllToAll:
		x = asWords(x.Reshape(rows(e.Size, e.from)...), func(words hlo.Value) hlo.Value { return words.AllToAll(group) })
	case Broadcast:
		// The CPU plugin has no collective_broadcast. A sum of integers keeps every bit.
		x = asWords(x, func(words hlo.Value) hlo.Value {
			bits := words.Bitcast(hlo.Unsigned(words.DType().Size()))
			own := b.Replica().Eq(group[e.argument]).Select(bits.Convert(hlo.Uint32), 0)
			return own.AllReduce(group, Sum.combiner()).Convert(bits.DType()).Bitcast(words.DType())
		})
	default:
		x = asWords(x, func(words hlo.Value) hlo.Value { return words.SendToSecond(group) })
	}
	return b.Kernel(x.Reshape(e.to.Dims...))
}

// rows returns the dimensions of an array as count rows, and keeps its inner ones where it can.
func rows(count int, t hlo.Type) []int {
	if len(t.Dims) > 0 && t.Dims[0]%count == 0 {
		return slices.Concat([]int{count, t.Dims[0] / count}, t.Dims[1:])
	}
	return []int{count, t.Elements() / count}
}

// asWords moves x in a type that every backend has collectives for, by adding last dimensions.
func asWords(x hlo.Value, move func(hlo.Value) hlo.Value) hlo.Value {
	switch dtype := x.DType(); {
	case dtype.IsComplex():
		parts := asWords(hlo.Stack(x.Rank(), x.Real(), x.Imag()), move)
		return parts.At(parts.Rank()-1, 0).Complex(parts.At(parts.Rank()-1, 1))
	case dtype == hlo.Bool:
		return move(x.Convert(hlo.Uint8)).Convert(hlo.Bool)
	case dtype.Size() == 8:
		return move(x.Bitcast(hlo.Uint32)).Bitcast(dtype)
	case dtype.IsFloat8():
		return move(x.Bitcast(hlo.Uint8)).Bitcast(dtype)
	}
	return move(x)
}
