package padding

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// A compile must be earned. At first anything new is compiled at once, since most of it comes back. But if step after step
// brings something new of one sort, the rest of that sort runs in a general form, until it has come back often enough.
//
//	New, step after step    General form
//	sizes of parameters     one family for all the models
//	outlines                op by op
//	mixes of buckets        op by op
//
// The last two are called irregular work. It may take other branches for each item of a batch, or have many sizes that
// change apart. No padding can make its programs repeat, but its kernels do.

// These were chosen on the loops of benchmarks/everyday.py, none of which is to compile after a hundred steps, and on
// the examples, none of which is to run op by op.
const (
	// A streak survives this many steps with no event.
	maxGap = 16
	// A kind of kernel counts as new again after this many.
	newKindGap = 64
	// The general form is taken after a streak of this length. A model's first steps have some new outlines too.
	newModelSteps   = 4
	newMixSteps     = 6
	newOutlineSteps = 12
	// A compile is earned by a streak of steps in which the same thing has come back.
	earningSteps = 12
	// A program with fewer kernels has too few arrangements to be irregular.
	minIrregularKernels = 4
	// A vector this short costs less than its launch does, and a TPU gives it a whole tile anyway. So the vectors
	// of a single op are padded to this at once, and a list that grows outgrows no bucket for a long time.
	shortVector = 1024
	// A single op of up to this size takes any variant that serves it, since rare pairs of small buckets are not worth a compile.
	smallOpBytes = 1 << 20
)

const maxKinds = 1 << 12

// streak counts the steps that have had an event, since the last long gap.
type streak struct{ count, step int }

func (s *streak) add(step int) (count int) {
	switch {
	case s.count == 0 || step-s.step > maxGap:
		s.count = 1
	case step > s.step:
		s.count++
	}
	s.step = max(s.step, step)
	return s.count
}

func (s *streak) earns(step int) bool { return s.add(step) >= earningSteps }

// noteUnforeseen notes a program that would need a compile. It reports whether that has gone on for a streak of the
// given length: with most of its kernels, and with few kinds of kernel that are new. A notebook or a suite of tests brings new
// programs all the time too, but of new kinds, and to run those op by op would only take more compiles.
func (h *History) noteUnforeseen(r *Request, length int) bool {
	kernels, count, hasNewKind := r.Program.Kernels, 0, false
	if len(kernels) < minIrregularKernels {
		return false
	}
	if len(h.kinds) > maxKinds {
		clear(h.kinds)
	}
	for _, k := range kernels {
		s, known := h.kinds[k.Kind]
		hasNewKind = hasNewKind || !known || r.Step-s.step > newKindGap
		if s.add(r.Step) >= length {
			count++
		}
		h.kinds[k.Kind] = s
	}
	if h.familiar.count = min(h.familiar.add(r.Step), 2*newOutlineSteps); hasNewKind {
		h.familiar.count /= 2
	}
	return 4*count >= 3*len(kernels) && h.familiar.count >= length
}

// opByOp divides an irregular program into its kernels, and keeps up their streaks.
func (h *History) opByOp(r *Request) Choice {
	h.noteUnforeseen(r, 0)
	return Choice{Splits: hlo.Range(1, len(r.Program.Kernels)), IsOpByOp: true}
}

// hasEarnedMix notes that an irregular family has come with the buckets of an instance.
func (h *History) hasEarnedMix(o *outline, in *instance, r *Request) bool {
	var buckets []int
	in.eachSize(func(extent int) { buckets = append(buckets, Above(in.extents[extent])) })
	returns, _ := h.mixes.At(h.keyOf(r, o.key, buckets), r.Step)
	return returns.earns(r.Step)
}

// movesApart reports whether some of a variant's free sizes have risen from the baseline while others have fallen.
// One of each is a batch and a length, whose pairs of buckets are few.
func (v *variant) movesApart(base baseline) bool {
	rising, falling := 0, 0
	for variable, i := range v.firsts {
		switch {
		case v.limits[variable] == 0 || v.derived[variable]:
		case v.extents[i] > base.extents[i]:
			rising++
		case v.extents[i] < base.extents[i]:
			falling++
		}
	}
	return min(rising, falling) > 0 && rising+falling >= 4
}

func (in *instance) hasOnlyVectors() bool {
	return !slices.ContainsFunc(in.program.Kernels, func(k *kernel.Kernel) bool {
		return slices.ContainsFunc(slices.Concat(k.Params, k.Outputs), func(t hlo.Type) bool { return len(t.Dims) > 1 })
	})
}
