package program

import (
	"slices"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/memo"
)

// ref names a value within a program: -1, -2, ... are its inputs, and 1, 2, ... its kernels' outputs.
type ref int32

func (r ref) isInput() bool { return r < 0 }
func (r ref) input() int    { return int(-r - 1) }

// dataflow is what a program computes. Launches that differ in the rest of a Program share it.
type dataflow struct {
	Inputs  []hlo.Type
	Kernels []*kernel.Kernel
	// operands lists the operands of every kernel, in order.
	operands []ref
	outputs  []ref
	// variables is the number of true sizes that a padded program takes.
	variables int
	// clone derives these from the rest. Results holds the type of each output.
	Results []hlo.Type   `key:"-"`
	digest  canon.Digest `key:"id"`
	// weight follows from the kernels, and is found when it is first needed.
	weight *kernel.Weight `key:"-"`
}

var dataflows canon.Encoder[dataflow]

// clone returns a finished copy of a draft.
func (d dataflow) clone() *dataflow {
	d.Inputs, d.Kernels, d.operands, d.outputs = slices.Clone(d.Inputs), slices.Clone(d.Kernels), slices.Clone(d.operands), slices.Clone(d.outputs)
	computed := []hlo.Type{{}}
	for _, k := range d.Kernels {
		computed = append(computed, k.Outputs...)
	}
	d.Results, d.digest, d.weight = pick(d.outputs, d.Inputs, computed), dataflows.Sum(&d), nil
	return &d
}

// pick returns what each ref names. The first of computed is not used.
func pick[T any](refs []ref, inputs, computed []T) []T {
	picked := make([]T, len(refs))
	for i, r := range refs {
		if r.isInput() {
			picked[i] = inputs[r.input()]
		} else {
			picked[i] = computed[r]
		}
	}
	return picked
}

type recentDataflows struct{ memo.Recent[dataflow] }

// recognised is clone, but returns an earlier dataflow if that equals the draft.
func (r *recentDataflows) recognised(draft *dataflow, verifies bool) (*dataflow, error) {
	var hint memo.Hint
	for _, k := range draft.Kernels {
		hint = hint.With(k.ShortKey())
	}
	for _, output := range draft.outputs {
		hint = hint.With(uint64(output))
	}
	known := r.At(hint)
	if *known == nil || !dataflows.Equal(*known, draft) {
		*known = draft.clone()
	} else if verifies {
		fresh := draft.clone()
		if fresh.digest != (*known).digest || !slices.EqualFunc(fresh.Kernels, (*known).Kernels, (*kernel.Kernel).Matches) {
			return fresh, fault.Stale("program for %v", fresh.Ops())
		}
		return fresh, nil
	}
	return *known, nil
}

// Digest is equal for programs that compute the same, whatever their donations, scopes and options.
func (d *dataflow) Digest() canon.Digest { return d.digest }

// Outline is equal for programs that have the same ops and wiring, whatever their sizes.
func (d dataflow) Outline() canon.Digest {
	d.Inputs, d.Kernels = kernel.Outlines(d.Inputs), slices.Clone(d.Kernels)
	for i, k := range d.Kernels {
		d.Kernels[i] = k.Erased().Outline
	}
	return dataflows.Sum(&d)
}

// EachInputUse visits each parameter of a kernel that an input of the program supplies.
func (d *dataflow) EachInputUse(visit func(input, position, param int)) {
	operands := d.operands
	for position, k := range d.Kernels {
		for param, role := range k.Roles {
			if role != kernel.Operand {
				continue
			}
			if operands[0].isInput() {
				visit(operands[0].input(), position, param)
			}
			operands = operands[1:]
		}
	}
}

// Producers returns the position of the kernel behind each output.
func (d *dataflow) Producers() []int {
	positions := []int{0}
	for position, k := range d.Kernels {
		positions = append(positions, hlo.Repeat(position, len(k.Outputs))...)
	}
	return pick(d.outputs, nil, positions)
}

// Rules returns the sorted names of the rules behind the kernels, or behind the padded ones alone.
func (d *dataflow) Rules(onlyPadded bool) []string {
	names := []string{}
	for _, k := range d.Kernels {
		if !onlyPadded || slices.Contains(k.Roles, kernel.Sizes) {
			names = append(names, k.Rules...)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Ops returns the names of the ops behind the kernels, each once, in order.
func (d *dataflow) Ops() (names []string) {
	for _, k := range d.Kernels {
		if !slices.Contains(names, k.Name) && !k.IsView() {
			names = append(names, k.Name)
		}
	}
	return names
}

// FirstCollective returns the position of the first kernel that other ranks take part in, or -1.
func (d *dataflow) FirstCollective() int {
	return slices.IndexFunc(d.Kernels, func(k *kernel.Kernel) bool { return k.Collective != nil })
}
