package graph

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// aside returns the launch of a kernel of our own, which has one output, on cells that are held for it.
func aside(kernel *Kernel, site int32, inputs ...*Cell) *Launch {
	p := &Program{dataflow: &dataflow{Inputs: kernel.Params, Kernels: []*Kernel{kernel}, outputs: []ref{1}}}
	for i := range inputs {
		p.operands = append(p.operands, ref(-i-1))
	}
	p.seal()
	return &Launch{Program: p, Exact: p, Sites: []int32{site}, Note: kernel.Name, Inputs: inputs}
}

// FitsInParcel reports whether verdicts can travel to the host with a cell. Only a number takes them along, since
// each type of parcel is a program to compile. Some float8 types have no zero to say that a check has passed.
func FitsInParcel(c *Cell) bool { return c.Type.Elements() == 1 && !c.Type.DType.IsFloat8() }

// Parcel launches the joining of a number and some verdicts, so that one read brings them all. The number may be nil. It takes
// over a hold on each verdict, and returns a cell that is held for the caller.
func (r *Recorder) Parcel(number *Cell, verdicts []*Cell) *Cell {
	b := KernelBuilder{Label: Label{Name: "a read that brings the results of checks"}}
	inputs, parts := verdicts, []hlo.Value(nil)
	if number != nil {
		inputs = slices.Concat([]*Cell{number.Hold()}, verdicts)
	}
	for _, input := range inputs {
		parts = append(parts, b.Input(Operand, input.Type).Flatten().Convert(inputs[0].Type.DType))
	}
	launch := aside(b.Kernel(hlo.Concat(0, parts...)), int32(r.Caller.Site), inputs...)
	parcel := (&Cell{Type: launch.Program.results[0]}).Hold()
	launch.Outputs, launch.Batch = []*Cell{parcel.Hold()}, &Batch{Launches: []*Launch{launch}}
	r.Submit(launch)
	r.Issue(launch.Batch)
	return parcel
}

// OpenParcel returns the bytes of a parcel's number, and those of its verdicts one after the other.
func OpenParcel(dtype hlo.DType, data []byte) (number, verdicts []byte) {
	for element := range slices.Chunk(data[dtype.Size():], dtype.Size()) {
		verdicts = append(verdicts, slices.Max(element))
	}
	return data[:dtype.Size()], verdicts
}
