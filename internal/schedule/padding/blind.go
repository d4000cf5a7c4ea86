package padding

import "slices"

// Two choices are blind to the history. They pad sizes that have never been seen to change.

// chooseCanonical is for the deterministic mode. A padded sum rounds otherwise than an exact one, and a resumed run cannot
// know which sizes have changed before. So each size is padded to its bucket from the start, unless it is a
// parameter's, or a bucket already. Sizes within the smallest bucket are so few that each may have a program.
func (h *History) chooseCanonical(r *Request) Choice {
	fixed := r.parameterSizes()
	choice, known := h.canonical.Get(h.keyOf(r, r.Program.Digest(), fixed))
	if !known {
		in := newInstance(r.Program)
		varies := func(i int) bool {
			extent := in.extents[i]
			return extent > Above(1) && extent != Above(extent) && !slices.Contains(fixed, extent)
		}
		if choice = in.paddedWhere(varies, Above, r.Mode == Poison); choice.Padded != nil {
			choice.Note += ", as in any deterministic run"
		}
		h.canonical.Put(h.key, choice)
	}
	return choice
}

// forced is for tests of the padding rules.
func forced(in *instance) Choice {
	// Two is also the length of a random key. The margin is odd, so that it suits no tile.
	const smallest, margin = 3, 3
	varies := make([]bool, len(in.extents))
	in.eachSize(func(extent int) { varies[extent] = in.extents[extent] >= smallest })
	return in.paddedWhere(func(i int) bool { return varies[i] }, func(size int) int { return size + margin }, true)
}

// paddedWhere gives a variable to each value among some extents, except for those that turn out to have no padding rule.
func (in *instance) paddedWhere(varies func(extent int) bool, limitOf func(size int) int, poison bool) Choice {
	isRefused := map[int]bool{}
	for {
		v := newVariant(in, func(i int) (int, bool) { return in.extents[i], varies(i) && !isRefused[in.extents[i]] })
		if len(v.firsts) == 0 {
			return Choice{}
		}
		v.limits, v.derived = make([]int, len(v.firsts)), make([]bool, len(v.firsts))
		in.eachSize(func(extent int) {
			if variable := v.variables[extent]; variable >= 0 {
				v.limits[variable] = limitOf(in.extents[extent])
			}
		})
		refusals := v.build(poison)
		if refusals == nil {
			return v.choice(in)
		}
		for _, refusal := range refusals {
			isRefused[in.extents[v.firsts[refusal.Variable]]] = true
		}
	}
}
