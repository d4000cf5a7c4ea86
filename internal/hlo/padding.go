package hlo

import (
	"fmt"
	"math"
	"reflect"
	"slices"
)

// Fixed marks an extent that does not vary.
const Fixed = -1

// Buckets says which of a function's extents are to vary, and how far.
type Buckets struct {
	// Variables holds, for each extent, the run-time number that stands for it, or Fixed. Sizes that a
	// primitive needs to be equal must share a variable.
	Variables []int
	// Limits holds the padded size for each variable.
	Limits []int
	// Poison fills the parameters' padding with NaN and extreme integers, to expose a rule that reads it.
	Poison bool
}

// Padded is one function that stands for many of the same structure.
type Padded struct {
	// Func has the parameters and results of the originals, with the true elements in the leading
	// corner and anything at all in the rest. A last Int32 parameter takes the variables' values.
	Func *Func
	// conserved pairs the extents between which a reshape was assumed to keep its elements.
	conserved [][2][]int
}

// Serves reports whether Func computes the function of the same structure that has these extents,
// given that they agree with the Buckets.
func (p *Padded) Serves(extents []int) bool {
	for _, pair := range p.conserved {
		if Product(Pick(extents, pair[0])) != Product(Pick(extents, pair[1])) {
			return false
		}
	}
	return true
}

// AssumesSame reports whether both were built on the same reading of their reshapes. A coincidence of
// sizes can allow two readings, each of which is right wherever it Serves.
func (p *Padded) AssumesSame(other *Padded) bool {
	return reflect.DeepEqual(p.conserved, other.conserved)
}

// NoRuleError says that a primitive needs one of the variables to be fixed.
type NoRuleError struct {
	Primitive string
	Variable  int
}

func (e *NoRuleError) Error() string {
	return fmt.Sprintf("%s has no padding rule for this size", e.Primitive)
}

// Pad generalises f to all sizes within the buckets.
func Pad(f *Func, buckets Buckets) (padded *Padded, refusal *NoRuleError) {
	defer func() {
		if cause := recover(); cause != nil {
			refusal, _ = cause.(*NoRuleError)
			if refusal == nil {
				panic(cause)
			}
		}
	}()
	result, b := &Padded{}, &Builder{}
	p := newPadder(result, buckets, f, 0)
	params := make([]Value, len(f.params))
	for i, id := range f.params {
		params[i] = b.Parameter(Type{f.instrs[id].typ.DType, p.paddedDims(id)})
	}
	result.Func = b.Finish(p.run(params, b.Parameter(Type{Int32, []int{len(buckets.Limits)}}))...)
	return result, nil
}

// padder rebuilds one function, or one region of it. Ids are those of the exact function.
type padder struct {
	*Padded
	Buckets
	f *Func
	// starts holds the place of each instruction's extents among those of the outermost function.
	starts []int
	b      *Builder
	values []Value
	sizes  Value
	// id is the instruction being rebuilt.
	id int
}

func newPadder(result *Padded, buckets Buckets, f *Func, firstExtent int) *padder {
	starts := f.Extents().starts
	for id := range starts {
		starts[id] += firstExtent
	}
	return &padder{Padded: result, Buckets: buckets, f: f, starts: starts, values: make([]Value, len(f.instrs))}
}

func (p *padder) run(params []Value, sizes Value) []Value {
	p.b, p.sizes = sizes.b, sizes
	for i, id := range p.f.params {
		p.values[id] = params[i]
		if p.Poison {
			p.values[id] = p.masked(id, params[i].AllDims(), p.poison(params[i].DType(), i))
		}
	}
	for p.id = range p.f.instrs {
		p.rebuild()
	}
	return Pick(p.values, p.f.results)
}

// regionBody returns what builds a region on padded parameters, the last of which holds the true sizes.
func (p *padder) regionBody(region *Func, firstExtent int) func(params []Value) []Value {
	return func(params []Value) []Value {
		last := len(params) - 1
		return newPadder(p.Padded, p.Buckets, region, firstExtent).run(params[:last], params[last])
	}
}

func (p *padder) poison(dtype DType, param int) Value {
	switch {
	case dtype.IsInexact():
		return p.b.Float(dtype, math.NaN())
	case param%2 == 1 && dtype.IsSigned():
		return p.b.Lowest(dtype)
	}
	return p.b.Greatest(dtype)
}

func (p *padder) rebuild() {
	in := &p.f.instrs[p.id]
	if in.prim == parameterOp || in.prim == resultOp {
		return
	}
	for i, x := range in.prim.pad(p, in, Pick(p.values, in.operands)) {
		p.values[p.id+i] = x.Resize(p.paddedDims(p.id + i))
	}
}

// padAlike is the rule of primitives whose true results depend on no element of the padding.
func padAlike(p *padder, in *instr, operands []Value) []Value {
	var types []Type
	for _, id := range p.f.resultIDs(p.id) {
		types = append(types, Type{p.f.instrs[id].typ.DType, p.paddedDims(id)})
	}
	return p.b.emitMany(*in, types, operands...)
}

func (p *padder) varies(id, dim int) bool { return p.Variables[p.starts[id]+dim] != Fixed }

func (p *padder) variesAny(id int, dims []int) bool {
	return slices.ContainsFunc(dims, func(d int) bool { return p.varies(id, d) })
}

// variesInside reports whether any of dims but the first varies.
func (p *padder) variesInside(id int, dims []int) bool {
	return len(dims) > 1 && p.variesAny(id, dims[1:])
}

func (p *padder) paddedDims(id int) []int {
	dims := slices.Clone(p.f.instrs[id].typ.Dims)
	for d := range dims {
		if variable := p.Variables[p.starts[id]+d]; variable != Fixed {
			dims[d] = p.Limits[variable]
		}
	}
	return dims
}

// number returns an extent as an Int32 scalar, given its value in the exact function.
func (p *padder) number(extent, value int) Value {
	if variable := p.Variables[extent]; variable != Fixed {
		return p.sizes.At(0, variable)
	}
	return p.b.Int(Int32, value)
}

// size returns a true size as an Int32 scalar.
func (p *padder) size(id, dim int) Value {
	return p.number(p.starts[id]+dim, p.f.instrs[id].typ.Dims[dim])
}

// attributeExtent returns the place among the extents of an entry in a list of the current
// instruction. Its regions come where a list after the last would.
func (p *padder) attributeExtent(list, index int) int {
	in := &p.f.instrs[p.id]
	extent := p.starts[p.id] + len(in.typ.Dims) + index
	for _, earlier := range in.prim.extents {
		if earlier < list {
			extent += len(in.ints[earlier])
		}
	}
	return extent
}

// attribute returns an entry in a list of the current instruction as an Int32 scalar, if it varies.
func (p *padder) attribute(list, index int) (number Value, varies bool) {
	extent := p.attributeExtent(list, index)
	if p.Variables[extent] == Fixed {
		return Value{}, false
	}
	return p.number(extent, 0), true
}

func (p *padder) requireFixedExtent(extent int) {
	if variable := p.Variables[extent]; variable != Fixed {
		panic(&NoRuleError{p.f.instrs[p.id].prim.name, variable})
	}
}

// requireFixed refuses to pad the given dimensions of a value. Negative ones count from the end.
func (p *padder) requireFixed(id int, dims ...int) {
	for _, d := range dims {
		rank := len(p.f.instrs[id].typ.Dims)
		p.requireFixedExtent(p.starts[id] + (d+rank)%rank)
	}
}

// requireFixedList refuses to vary a list of the current instruction.
func (p *padder) requireFixedList(list int) {
	for i := range p.f.instrs[p.id].ints[list] {
		p.requireFixedExtent(p.attributeExtent(list, i))
	}
}

// masked returns a value with its padding along dims replaced by fill.
func (p *padder) masked(id int, dims []int, fill Operand) Value {
	x := p.values[id]
	for _, d := range dims {
		if p.varies(id, d) {
			x = x.Iota(d).Lt(p.size(id, d)).Select(x, fill)
		}
	}
	return x
}
