package bucket

import (
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// instance is a program at exact sizes, with the extents of all its steps in one list.
type instance struct {
	program    *graph.Program
	structures []canon.Digest
	extents    []int
	// starts holds the place of each step's extents, and then their number.
	starts []int
	// weights holds the sizes of the inputs that are a model's parameters.
	weights []int
	// stored holds the type in which each input lies on the device.
	stored []hlo.Type
}

func newInstance(p *graph.Program, inputs []*graph.Value) *instance {
	in := &instance{program: p, structures: make([]canon.Digest, len(p.Steps)), starts: make([]int, len(p.Steps)+1)}
	for step, kernel := range p.Steps {
		structure, extents := kernel.Shapes()
		in.structures[step], in.starts[step+1] = structure, in.starts[step]+len(extents.Values)
	}
	in.extents = make([]int, 0, in.starts[len(p.Steps)])
	for step := range p.Steps {
		in.extents = append(in.extents, in.extentsOf(step).Values...)
	}
	for _, input := range inputs {
		if in.stored = append(in.stored, input.Cell().Type); input.IsWeight {
			in.weights = append(in.weights, input.Type.Dims...)
		}
	}
	return in
}

func (in *instance) extentsOf(step int) *hlo.Extents {
	_, extents := in.program.Steps[step].Shapes()
	return extents
}

// eachSize visits the place of each extent that is a dimension.
func (in *instance) eachSize(visit func(extent int)) {
	for step := range in.program.Steps {
		for i, isSize := range in.extentsOf(step).IsSize {
			if isSize {
				visit(in.starts[step] + i)
			}
		}
	}
}

// eachStoredSize visits each dimension of an input, with the size at which it lies on the device.
func (in *instance) eachStoredSize(visit func(extent, stored int)) {
	in.program.EachInputUse(func(input, step, param int) {
		for d, stored := range in.stored[input].Dims {
			visit(in.starts[step]+in.program.Steps[step].Func.ParamExtent(in.extentsOf(step), param, d), stored)
		}
	})
}

// eachAppend visits the sizes before and after each join of more on to an operand.
func (in *instance) eachAppend(visit func(before, after int)) {
	for step, kernel := range in.program.Steps {
		for _, a := range kernel.Appends {
			extents, start := in.extentsOf(step), in.starts[step]
			visit(start+kernel.Func.ParamExtent(extents, a.Param, a.Dim), start+kernel.Func.ResultExtent(extents, a.Result, a.Dim))
		}
	}
}
