package padding

import (
	"fmt"
	"slices"
	"strings"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/program"
)

// variant is one padded program, with the instance that it was built from.
type variant struct {
	*instance
	// variables holds, for each extent, its variable or hlo.Fixed. firsts finds an extent of each.
	variables, firsts []int
	// limits is zero for a variable that is no dimension. A derived limit follows from other ones.
	limits  []int
	derived []bool

	padded *program.Program
	// paddings is nil for a kernel with no variables.
	paddings []*hlo.Padded
	volume   int
	note     string
}

// newVariant gives one variable to each set of extents with equal keys.
func newVariant[Key comparable](in *instance, keyOf func(extent int) (key Key, varies bool)) *variant {
	v, ids := &variant{instance: in, variables: make([]int, len(in.extents))}, map[Key]int{}
	for i := range in.extents {
		key, varies := keyOf(i)
		if _, known := ids[key]; varies && !known {
			ids[key], v.firsts = len(v.firsts), append(v.firsts, i)
		}
		v.variables[i] = hlo.Fixed
		if varies {
			v.variables[i] = ids[key]
		}
	}
	return v
}

// design varies the extents that vary in base or differ from it. Those that have been equal in every
// instance share a variable, as the sizes that a primitive needs to be equal always have been.
func design(in *instance, base baseline) *variant {
	v := newVariant(in, func(i int) ([3]int, bool) {
		variable := hlo.Fixed
		if base.variables != nil {
			variable = base.variables[i]
		}
		return [3]int{variable, base.extents[i], in.extents[i]}, variable != hlo.Fixed || base.extents[i] != in.extents[i]
	})
	sizes := make([]size, len(v.firsts))
	for variable, i := range v.firsts {
		sizes[variable] = size{now: in.extents[i], before: base.extents[i], beforeIsSteady: base.isSteady}
	}
	var unused size
	at := func(extent int) *size {
		if v.variables[extent] == hlo.Fixed {
			return &unused
		}
		return &sizes[v.variables[extent]]
	}
	in.eachSize(func(extent int) { at(extent).uses++ })
	areVectors := in.hasOnlyVectors()
	in.eachStoredSize(func(extent, stored int) {
		// What a short vector may waste, a matrix with that many rows may not.
		if s := at(extent); areVectors || stored != shortVector || 4*s.now > stored {
			s.stored = max(s.stored, stored)
		}
	})
	for i := range sizes {
		if s := &sizes[i]; in.isSingleOp && areVectors && s.uses > 0 && s.now < shortVector {
			s.stored = max(s.stored, shortVector)
		}
	}
	in.eachAppend(func(before, after int, areTokens bool) {
		if v.variables[before] != hlo.Fixed && v.variables[after] != hlo.Fixed {
			if at(before).growsTo = at(after); areTokens {
				at(before).room = tokenRoom
			}
		}
	})
	chooseLimits(sizes)
	for _, s := range sizes {
		v.limits, v.derived = append(v.limits, s.limit), append(v.derived, s.isDerived)
	}
	return v
}

// build pads each kernel. It returns the refusal of each that cannot be padded.
func (v *variant) build(poison bool) (refusals map[int]*hlo.NoRuleError) {
	kernels := slices.Clone(v.program.Kernels)
	v.paddings = make([]*hlo.Padded, len(kernels))
	for position, k := range kernels {
		variables := v.variables[v.starts[position]:v.starts[position+1]]
		if !slices.ContainsFunc(variables, func(variable int) bool { return variable != hlo.Fixed }) {
			continue
		}
		padded, refusal := hlo.Pad(k.Func, hlo.Buckets{Variables: variables, Limits: v.limits, Poison: poison})
		if refusal == nil {
			v.paddings[position], kernels[position] = padded, k.Padded(padded)
			continue
		}
		if refusals == nil {
			refusals = map[int]*hlo.NoRuleError{}
		}
		refusals[position] = refusal
	}
	if refusals != nil {
		return refusals
	}
	var grown []string
	for variable, limit := range v.limits {
		v.volume += limit
		if limit > v.extents[v.firsts[variable]] && !v.derived[variable] {
			grown = append(grown, fmt.Sprintf("%d to %d", v.extents[v.firsts[variable]], limit))
		}
	}
	v.padded, v.note = v.program.WithKernels(kernels, len(v.limits)), "it now takes its sizes and offsets at run time"
	if grown != nil {
		v.note = "it is padded from " + strings.Join(slices.Compact(grown), " and from ")
	}
	return nil
}

// serves reports whether the padded program computes the instance.
func (v *variant) serves(in *instance) bool {
	serves, known := in.served[v]
	if !known {
		serves = v.computes(in)
		in.served[v] = serves
	}
	return serves
}

// computes is serves, with nothing remembered.
func (v *variant) computes(in *instance) bool {
	if !slices.Equal(v.structures, in.structures) {
		return false
	}
	for variable, i := range v.firsts {
		if limit := v.limits[variable]; limit > 0 && in.extents[i] > limit {
			return false
		}
	}
	for i, variable := range v.variables {
		if variable == hlo.Fixed && in.extents[i] != v.extents[i] || variable != hlo.Fixed && in.extents[i] != in.extents[v.firsts[variable]] {
			return false
		}
	}
	for position, padded := range v.paddings {
		if padded != nil && !padded.Serves(in.extents[in.starts[position]:]) {
			return false
		}
	}
	return true
}

// suits reports whether the variant takes the padded inputs as they are, and wastes no more than a
// new one would.
func (v *variant) suits(in *instance) bool {
	inherits := false
	for i, stored := range in.stored {
		if !stored.Equal(in.program.Inputs[i]) {
			inherits = true
			if !stored.Equal(v.padded.Inputs[i]) {
				return false
			}
		}
	}
	if in.isSingleOp && v.bytes() <= smallOpBytes {
		return true
	}
	for variable, i := range v.firsts {
		if v.limits[variable] > Above(in.extents[i]+1) && !v.derived[variable] && !(inherits && v.inherits(in, variable)) {
			return false
		}
	}
	return true
}

func (v *variant) bytes() int {
	inputs, outputs, _ := v.padded.Bytes()
	return inputs + outputs
}

// inherits reports whether an input is already padded to a variable's limit.
func (v *variant) inherits(in *instance, variable int) (found bool) {
	in.eachStoredSize(func(extent, stored int) {
		found = found || v.variables[extent] == variable && stored == v.limits[variable]
	})
	return found
}

func (v *variant) choice(in *instance) Choice {
	return Choice{Padded: v.padded, Sizes: hlo.Pick(in.extents, v.firsts), Note: v.note}
}
