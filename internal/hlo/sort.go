package hlo

import (
	"fmt"
	"slices"
)

var (
	sortOp = &primitive{name: "stablehlo.sort", render: func(f *Func, in *instr) string {
		return axis("dimension")(f, in) + ", is_stable = true"
	}}
	topKOp = &primitive{name: "chlo.top_k", pad: padTopK, render: func(_ *Func, in *instr) string {
		return fmt.Sprintf("k = %d : i64", in.typ.Dims[len(in.typ.Dims)-1])
	}}
)

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { sortOp.pad = padSort }

// Sort sorts arrays of one shape together along dim, and keeps the order of ties. before gets one
// scalar of each array on either side, and must be a strict weak order.
func Sort(operands []Value, dim int, before func(left, right []Value) Value) []Value {
	x := operands[0]
	x.requireDims(dim)
	var pairs []Type
	for _, operand := range operands {
		require(slices.Equal(operand.Dims(), x.Dims()), "%v cannot be sorted with %v", operand.Type(), x.Type())
		pairs = append(pairs, Type{DType: operand.DType()}, Type{DType: operand.DType()})
	}
	comparator := x.b.region(pairs, func(params []Value) []Value {
		var left, right []Value
		for pair := range slices.Chunk(params, 2) {
			left, right = append(left, pair[0]), append(right, pair[1])
		}
		return []Value{before(left, right)}
	})
	require(comparator.Results()[0].Equal(Type{DType: Bool}), "a comparator returns %v", comparator.Results()[0])
	return x.b.emitMany(instr{prim: sortOp, ints: [][]int{{dim}}, regions: []*Func{comparator}}, typesOf(operands, x.Dims()), operands...)
}

// One more key keeps the padding behind every true element.
func padSort(p *padder, in *instr, operands []Value) []Value {
	dim, count := in.ints[0][0], len(operands)
	if !p.varies(in.operands[0], dim) {
		return padAlike(p, in, operands)
	}
	isPadding := operands[0].Iota(dim).Ge(p.size(in.operands[0], dim))
	return Sort(append(operands, isPadding), dim, func(left, right []Value) Value {
		var pairs []Value
		for i := range count {
			pairs = append(pairs, left[i], right[i])
		}
		return left[count].Eq(right[count]).Select(left[0].b.Inline(in.regions[0], pairs...)[0], right[count])
	})[:count]
}

// TopK returns the k greatest elements along the last dimension, greatest first, and their Int32
// indices. Of equal ones the earlier wins. A NaN is beyond the infinity of its own sign.
func (x Value) TopK(k int) (values, indices Value) {
	require(k >= 0 && k <= x.Dim(x.Rank()-1) && realType(x.DType()), "%v has no %d greatest elements", x.Type(), k)
	dims := With(x.Dims(), x.Rank()-1, k)
	results := x.b.emitMany(instr{prim: topKOp}, []Type{{x.DType(), dims}, {Int32, dims}}, x)
	return results[0], results[1]
}

// The padding ties with the lowest true element at best, and comes after it.
func padTopK(p *padder, in *instr, operands []Value) []Value {
	dims, last := operands[0].Dims(), operands[0].Rank()-1
	lowest, extra := p.b.Lowest(operands[0].DType()), max(p.paddedDims(p.id)[last]-dims[last], 0)
	x := p.masked(in.operands[0], []int{last}, lowest).Pad(lowest, nil, With(Repeat(0, len(dims)), last, extra), nil)
	return padAlike(p, in, []Value{x})
}
