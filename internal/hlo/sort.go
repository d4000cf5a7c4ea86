package hlo

import "slices"

var sortOp = &primitive{name: "stablehlo.sort", attributes: func(f *Func, in *instr) string {
	return axis("dimension")(f, in) + ", is_stable = true"
}}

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
