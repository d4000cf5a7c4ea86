package hlo

import "slices"

// A function's extents are the numbers in it that follow from the sizes of its arrays: every
// dimension, and such attributes as the start of a slice. All the rest is its structure.

// Structure returns a copy of f with its extents erased. It serves only to be compared or hashed.
func (f *Func) Structure() *Func {
	erased := *f
	erased.instrs = slices.Clone(f.instrs)
	for id := range erased.instrs {
		in := &erased.instrs[id]
		in.typ, in.ints, in.regions = in.typ.Outline(), slices.Clone(in.ints), slices.Clone(in.regions)
		for _, list := range in.prim.extents {
			in.ints[list] = nil
		}
		for i, region := range in.regions {
			in.regions[i] = region.Structure()
		}
	}
	return &erased
}

// Outline returns the part of a type that is structure. Sizes of zero and one count as structure,
// since they vanish and broadcast. All other sizes become two.
func (t Type) Outline() Type {
	t.Dims = slices.Clone(t.Dims)
	for d, size := range t.Dims {
		t.Dims[d] = min(size, 2)
	}
	return t
}

// Extents lists a function's extents, in an order that depends only on its structure.
type Extents struct {
	Values []int
	// IsSize is false for an attribute.
	IsSize []bool
	// starts holds the place of each instruction's dimensions. Its attributes and regions follow them.
	starts []int
}

func (f *Func) Extents() Extents {
	e := Extents{starts: make([]int, len(f.instrs))}
	add := func(values []int, isSize bool) {
		for _, value := range values {
			e.Values, e.IsSize = append(e.Values, value), append(e.IsSize, isSize)
		}
	}
	for id, in := range f.instrs {
		e.starts[id] = len(e.Values)
		add(in.typ.Dims, true)
		for _, list := range in.prim.extents {
			add(in.ints[list], false)
		}
		for _, region := range in.regions {
			if inner := region.Extents(); len(inner.Values) > 0 {
				e.Values, e.IsSize = append(e.Values, inner.Values...), append(e.IsSize, inner.IsSize...)
			}
		}
	}
	return e
}

// ParamExtent returns the place among f's extents of one dimension of a parameter.
func (f *Func) ParamExtent(e *Extents, param, dim int) int { return e.starts[f.params[param]] + dim }

// Append says that a result is a parameter, with more joined on along a dimension.
type Append struct{ Param, Result, Dim int }

func (f *Func) Appends() (appends []Append) {
	for result, id := range f.results {
		if in := &f.instrs[id]; in.prim == concatOp {
			if param := slices.Index(f.params, in.operands[0]); param >= 0 {
				appends = append(appends, Append{param, result, in.ints[0][0]})
			}
		}
	}
	return appends
}

// WritesPartOfParam reports whether the function writes to a part of a parameter.
func (f *Func) WritesPartOfParam() bool {
	return slices.ContainsFunc(f.instrs, func(in instr) bool {
		if in.prim != updateOp && in.prim != scatterOp {
			return false
		}
		target := &f.instrs[in.operands[0]]
		for target.prim == reshapeOp {
			target = &f.instrs[target.operands[0]]
		}
		return target.prim == parameterOp
	})
}

// ResultExtent is ParamExtent for a result.
func (f *Func) ResultExtent(e *Extents, result, dim int) int {
	return e.starts[f.results[result]] + dim
}
