package padding

import (
	"slices"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/hlo"
)

// These were chosen on the examples, and on decoding with a growing cache.
const (
	// A program is compiled exactly after this many steps in a row with the same sizes.
	settlingSteps = 16
	// A size that has run for this many steps is known to fit in memory, and serves as a limit.
	steadySteps = 4
	// Sizes within one step are a network's stages, unless there are more of them than this.
	maxStages = 8
	// A kernel whose very structure has changed this often follows a size that cannot be padded.
	maxStructures = 2
)

// These only bound a family's memory.
const (
	maxExamples = 32
	maxVariants = 64
)

// family holds the programs with one outline, as a rule of one model.
type family struct {
	// round counts the steps in which the family has run, the last of which was step.
	step, round int
	// examples holds members that have run exactly.
	examples []example
	variants []*variant
	// structures holds those seen for each kernel, and apart marks the kernels that cannot be padded.
	structures [][]canon.Digest
	apart      []bool
	// hasRefused says that a kernel has been found to lack a padding rule.
	hasRefused bool
	// isIrregular says that its sizes keep bringing new mixes of buckets. It last ran op by op in irregularRound.
	isIrregular    bool
	irregularRound int
}

type example struct {
	*instance
	member *member
	round  int
}

// count notes a launch of a member.
func (f *family) count(m *member, step int) {
	if f.step < step {
		f.step, f.round = step, f.round+1
	}
	switch m.lastRound {
	case f.round:
	case f.round - 1:
		m.run++
	default:
		m.run = 1
	}
	m.lastRound = f.round
	f.isIrregular = f.isIrregular && f.round-f.irregularRound <= maxGap
}

// chooseIn is for a member that is not simply exact.
func (h *History) chooseIn(f *family, m *member, r *Request) (choice Choice) {
	in, o := h.instanceOf(r), m.model.outline
	if choice, found := f.bestVariant(in); found || m.isExact {
		return choice
	}
	hasEarned := f.isIrregular && h.hasEarnedMix(o, in, r)
	if f.isIrregular && !hasEarned {
		f.irregularRound = f.round
		return h.opByOp(r)
	}
	if o.returns.count > 0 && len(f.examples) == 0 {
		// The outline has just earned a compile, and the next instance will show whether its sizes repeat too.
		f.addExample(in, m)
		return h.opByOp(r)
	}
	if earlier := f.earlier(); len(earlier) > 0 {
		f.noteStructures(in)
		base, found := nearest(in, earlier, f.variants)
		var v *variant
		// A lone kernel cannot be set further apart, so it is padded wherever its structure has been seen before.
		if found && (!slices.Contains(f.apart, true) || len(f.apart) == 1 && !f.hasRefused) {
			v = design(in, base)
		}
		isNewMix := v != nil && v.movesApart(base) || !found && !slices.ContainsFunc(earlier, in.hasStructuresOf)
		if isNewMix && !hasEarned && h.noteUnforeseen(r, newMixSteps) {
			f.isIrregular, f.irregularRound = true, f.round
			return h.opByOp(r)
		}
		if v != nil {
			if v = f.built(v, r.Mode == Poison); v != nil {
				return v.choice(in)
			}
		}
		if choice.Splits = f.splits(); choice.Splits != nil {
			return choice
		}
		if slices.Contains(f.apart, true) {
			choice.Note = "no padding rule serves this size"
		}
	}
	m.isExact = true
	f.addExample(in, m)
	return choice
}

func (in *instance) hasStructuresOf(e example) bool { return slices.Equal(in.structures, e.structures) }

func (f *family) addExample(in *instance, m *member) {
	in.stored = nil
	f.examples = appendBounded(f.examples, example{in, m, f.round}, maxExamples)
}

func appendBounded[T any](items []T, item T, most int) []T {
	return append(slices.Delete(items, 0, max(len(items)+1-most, 0)), item)
}

// earlier returns the examples from which other sizes count as a change.
func (f *family) earlier() []example {
	if len(f.examples) >= maxStages {
		return f.examples
	}
	return slices.DeleteFunc(slices.Clone(f.examples), func(e example) bool { return e.round == f.round })
}

func (f *family) noteStructures(in *instance) {
	if f.structures == nil {
		f.structures, f.apart = make([][]canon.Digest, len(in.structures)), make([]bool, len(in.structures))
		for position, structure := range f.examples[0].structures {
			f.structures[position] = []canon.Digest{structure}
		}
	}
	for position, structure := range in.structures {
		if !f.apart[position] && !slices.Contains(f.structures[position], structure) {
			f.structures[position] = append(f.structures[position], structure)
			f.apart[position] = len(f.structures[position]) > maxStructures
		}
	}
}

// splits returns the cuts that leave each kernel that cannot be padded by itself.
func (f *family) splits() (splits []int) {
	for position := 1; position < len(f.apart); position++ {
		if f.apart[position] || f.apart[position-1] {
			splits = append(splits, position)
		}
	}
	return splits
}

// bestVariant finds the smallest variant that serves the instance, and takes padded inputs as they are.
func (f *family) bestVariant(in *instance) (choice Choice, found bool) {
	var best *variant
	for _, v := range f.variants {
		if (best == nil || v.volume < best.volume) && v.serves(in) && v.suits(in) {
			best = v
		}
	}
	if best == nil {
		return choice, false
	}
	return best.choice(in), true
}

// built returns a variant that has been designed, or its equal. If a kernel has no padding rule, it is set apart instead.
func (f *family) built(v *variant, poison bool) *variant {
	in := v.instance
	for _, known := range f.variants {
		if slices.Equal(known.variables, v.variables) && slices.Equal(known.limits, v.limits) && known.serves(in) {
			return known
		}
	}
	if refusals := v.build(poison); refusals != nil {
		for position := range refusals {
			f.apart[position], f.hasRefused = true, true
		}
		return nil
	}
	// A variant keeps its instance, so these answers would chain it to variants that have been dropped.
	clear(in.served)
	f.variants = appendBounded(f.variants, v, maxVariants)
	return v
}

// baseline is what an instance is compared with, to see which of its extents vary.
type baseline struct {
	extents []int
	// variables is nil for an exact program.
	variables []int
	isSteady  bool
}

// nearest returns the baseline in which the fewest fixed extents differ from the instance's.
func nearest(in *instance, examples []example, variants []*variant) (best baseline, found bool) {
	least := len(in.extents) + 1
	consider := func(other *instance, b baseline) {
		if !slices.Equal(other.structures, in.structures) {
			return
		}
		distance := 0
		for i, extent := range b.extents {
			if extent != in.extents[i] && (b.variables == nil || b.variables[i] == hlo.Fixed) {
				distance++
			}
		}
		if distance <= least {
			best, found, least = b, true, distance
		}
	}
	for _, e := range examples {
		// Only a change of extents gives something to vary.
		if !slices.Equal(e.extents, in.extents) {
			consider(e.instance, baseline{extents: e.extents, isSteady: e.member.run >= steadySteps})
		}
	}
	for _, v := range variants {
		consider(v.instance, baseline{extents: v.extents, variables: v.variables})
	}
	return best, found
}
