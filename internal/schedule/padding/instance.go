package padding

import (
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/program"
)

// instance is a program at exact sizes, with the extents of all its kernels in one list.
type instance struct {
	program    *program.Program
	structures []canon.Digest
	extents    []int
	// starts holds the place of each kernel's extents, and then their number.
	starts []int
	// served holds the answers of variant.serves, which depend on nothing below. All launches of a program share it.
	served map[*variant]bool
	// stored holds the type in which each input lies on the device.
	stored []hlo.Type
	// isSingleOp says that the program is one kernel of irregular work.
	isSingleOp bool
}

// newInstance returns an instance that knows nothing of its inputs yet.
func newInstance(p *program.Program) *instance {
	in := &instance{
		program: p, structures: make([]canon.Digest, len(p.Kernels)), starts: make([]int, len(p.Kernels)+1), served: map[*variant]bool{},
	}
	for position, kernel := range p.Kernels {
		erased := kernel.Erased()
		in.structures[position], in.starts[position+1] = erased.Structure, in.starts[position]+len(erased.Extents.Values)
	}
	in.extents = make([]int, 0, in.starts[len(p.Kernels)])
	for position := range p.Kernels {
		in.extents = append(in.extents, in.extentsOf(position).Values...)
	}
	return in
}

// launched returns a copy of a new instance, for one launch of a program with the same digest.
func (in instance) launched(r *Request) *instance {
	in.program, in.stored, in.isSingleOp = r.Program, make([]hlo.Type, len(r.Inputs)), r.IsSingleOp
	for i, input := range r.Inputs {
		in.stored[i] = *input.Stored
	}
	return &in
}

func (in *instance) extentsOf(position int) *hlo.Extents {
	return &in.program.Kernels[position].Erased().Extents
}

// eachSize visits the place of each extent that is a dimension.
func (in *instance) eachSize(visit func(extent int)) {
	for position := range in.program.Kernels {
		for i, isSize := range in.extentsOf(position).IsSize {
			if isSize {
				visit(in.starts[position] + i)
			}
		}
	}
}

// eachStoredSize visits each dimension of an input, with the size at which it lies on the device.
func (in *instance) eachStoredSize(visit func(extent, stored int)) {
	in.program.EachInputUse(func(input, position, param int) {
		for d, stored := range in.stored[input].Dims {
			visit(in.starts[position]+in.program.Kernels[position].Func.ParamExtent(in.extentsOf(position), param, d), stored)
		}
	})
}

// eachAppend visits the sizes before and after each join of more on to an operand. Tokens are integers, of which
// each of a few sequences takes one more.
func (in *instance) eachAppend(visit func(before, after int, areTokens bool)) {
	for position, kernel := range in.program.Kernels {
		for _, a := range kernel.Appends {
			extents, start := in.extentsOf(position), in.starts[position]
			before, after := start+kernel.Func.ParamExtent(extents, a.Param, a.Dim), start+kernel.Func.ResultExtent(extents, a.Result, a.Dim)
			t := kernel.Func.Params()[a.Param]
			visit(before, after, t.DType.IsInteger() && in.extents[after] == in.extents[before]+1 && t.Elements() <= maxRoomySequences*in.extents[before])
		}
	}
}
