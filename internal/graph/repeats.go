package graph

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/memo"
)

// repeats recognises the dataflows that a recorder has cut before. In a loop that has settled that is all
// of them, so a cut allocates no dataflow and computes no digest.
type repeats struct {
	recent memo.Recent[dataflow]
	// draft is where each cut is wired up. Its lists are reused, so no program may keep it.
	draft dataflow
}

// blank returns the draft, emptied.
func (r *repeats) blank() *dataflow {
	d := &r.draft
	*d = dataflow{Inputs: d.Inputs[:0], Kernels: d.Kernels[:0], operands: d.operands[:0], outputs: d.outputs[:0]}
	return d
}

// sealed returns a new, sealed copy of the draft.
func (r *repeats) sealed() *dataflow {
	d := r.draft
	d.Inputs, d.Kernels, d.operands, d.outputs = slices.Clone(d.Inputs), slices.Clone(d.Kernels), slices.Clone(d.operands), slices.Clone(d.outputs)
	d.seal()
	return &d
}

// recognised is sealed, but returns an earlier dataflow if that equals the draft. One that verifies
// always returns a new one, with an error if the earlier one differs from it after all.
func (r *repeats) recognised(verifies bool) (*dataflow, error) {
	var hint memo.Hint
	for _, kernel := range r.draft.Kernels {
		hint = hint.With(kernel.likeness)
	}
	for _, output := range r.draft.outputs {
		hint = hint.With(uint64(output))
	}
	known := r.recent.At(hint)
	if *known == nil || !dataflows.Equal(*known, &r.draft) {
		*known = r.sealed()
	} else if verifies {
		fresh := r.sealed()
		if fresh.digest != (*known).digest || !slices.EqualFunc(fresh.Kernels, (*known).Kernels, matchesKernel) {
			return fresh, fault.Stale("program for %v", (&Program{dataflow: fresh}).Ops())
		}
		return fresh, nil
	}
	return *known, nil
}

func matchesKernel(a, b *Kernel) bool { return a == b || a.Matches(b) }
