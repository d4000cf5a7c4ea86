package hlo

import (
	"fmt"
	"math/bits"
)

// Both of these composites take a matrix whose rows lie in groups, a second operand, and an Int32 vector with the row
// at which each group ends. Those offsets must not fall, nor lie outside the matrix. Rows after the last are in no
// group. Results have the dtype of a matmul's.
const (
	// GroupedMatMulName has the attribute "summed".
	GroupedMatMulName = "grouped_matmul"
	GroupedSumsName   = "grouped_sums"
)

// GroupedMatMul multiplies each group of rows by that group's matrix. summed is the dimension of the matrices, 1 or 2,
// that meets the columns of x. A row in no group gives zeros.
func (x Value) GroupedMatMul(matrices, offsets Value, summed int) Value {
	require(x.Rank() == 2 && matrices.Rank() == 3 && x.DType() == matrices.DType() && x.Dim(1) == matrices.Dim(summed) && offsets.Dim(0) == matrices.Dim(0),
		"%v cannot be multiplied by %v in %d groups", x.Type(), matrices.Type(), offsets.Dim(0))
	attributes := append(x.PrecisionAttributes(), IntAttribute("summed", summed))
	return grouped(GroupedMatMulName, attributes, []int{x.Dim(0), matrices.Dim(3 - summed)}, []Value{x, matrices, offsets},
		func(t groupTile, x, matrices, result Value) Value {
			product := t.of(x).Dot(matrices.DynamicNarrow(0, t.group, 1).Squeeze(0), Contraction{Left: []int{1}, Right: []int{summed - 1}})
			return result.UpdateAlong(0, t.owns.Select(product, t.of(result)), t.start)
		})
}

// GroupedSums returns, for each group, the transpose of its rows of x times its rows of y. That is the gradient of the
// matrices of a GroupedMatMul.
func (x Value) GroupedSums(y, offsets Value) Value {
	require(x.Rank() == 2 && y.Rank() == 2 && x.DType() == y.DType() && x.Dim(0) == y.Dim(0), "%v and %v do not have the same rows", x.Type(), y.Type())
	return grouped(GroupedSumsName, x.PrecisionAttributes(), []int{offsets.Dim(0), x.Dim(1), y.Dim(1)}, []Value{x, y, offsets},
		func(t groupTile, x, y, result Value) Value {
			// Both sides are masked, because zero times a NaN of another group is NaN.
			product := t.owns.Select(t.of(x), 0).Dot(t.owns.Select(t.of(y), 0), Contraction{Left: []int{0}, Right: []int{0}})
			return result.UpdateAlong(0, result.DynamicNarrow(0, t.group, 1).Add(product), t.group)
		})
}

// groupTile is a fixed number of rows. owns is a column that is true for those that it is to compute, all of one group.
type groupTile struct{ group, start, owns Value }

func (t groupTile) of(x Value) Value { return x.DynamicNarrow(0, t.start, t.owns.Dim(0)) }

// grouped builds a composite whose body covers each group with tiles. Less than one tile is wasted on a group, and none
// on an empty one, so the work grows with the rows and not with the rows times the groups.
func grouped(name string, attributes Attributes, dims []int, operands []Value, add func(t groupTile, x, y, result Value) Value) Value {
	dtype := accumulator(operands[0].DType())
	if operands[0].IsEmpty() || operands[1].IsEmpty() || operands[2].IsEmpty() {
		return operands[0].b.Zeros(dtype, dims...)
	}
	return Composite(name, attributes, operands, func(params []Value) []Value {
		x, offsets, b := params[0], params[2], params[0].b
		step := groupTileLength(x.Dim(0), offsets.Dim(0))
		sizes := GroupSizes(offsets)
		counts := sizes.Add(step - 1).Div(step)
		ends := counts.CumSum(0)
		// Tile i of all the tiles begins at the row origins[group] + i*step.
		origins, lastStart := offsets.Sub(sizes).Sub(ends.Sub(counts).Mul(step)), x.Size(0).Convert(Int32).Sub(step).Max(0)
		return For(ends.Const(0), counts.Sum(0), []Value{b.Zeros(dtype, dims...)}, func(i Value, state []Value) []Value {
			group := ends.Le(i).Convert(Int32).Sum(0)
			first := origins.DynamicNarrow(0, group, 1).Squeeze(0).Add(i.Mul(step))
			start := first.Min(lastStart)
			rows := b.Iota(Int32, []int{min(step, x.Dim(0)), 1}, 0).Add(start)
			owns := rows.Ge(first).And(rows.Lt(offsets.DynamicNarrow(0, group, 1)))
			return []Value{add(groupTile{group, start, owns}, x, params[1], state[0])}
		})
	})[0]
}

// groupTileLength returns a power of two near the mean size of a group.
func groupTileLength(rows, groups int) int {
	return min(max(1<<bits.Len(uint(rows/groups))/2, 8), 512)
}

// GroupSizes returns the number of rows in each group, given the row at which each ends.
func GroupSizes(offsets Value) Value { return offsets.Sub(offsets.Pad(0, []int{1}, []int{-1}, nil)) }

// The lists of a ragged dot are the summed dimension of each operand, and the right one's dimension of groups, if any.
var raggedDotOp = &primitive{name: "chlo.ragged_dot", pad: padOpaque, render: func(_ *Func, in *instr) string {
	groups := ""
	if len(in.ints[2]) > 0 {
		groups = ", rhs_group_dimensions = " + bracketed(in.ints[2])
	}
	return fmt.Sprintf("precision_config = [#chlo<precision %[1]v>, #chlo<precision %[1]v>], ragged_dot_dimension_numbers = #chlo.ragged_dot<"+
		"lhs_contracting_dimensions = %s, rhs_contracting_dimensions = %s, lhs_ragged_dimensions = [0]%s>",
		Precision(in.attributes.Int(precisionAttribute)), bracketed(in.ints[0]), bracketed(in.ints[1]), groups)
}}

// RaggedDot builds one of the two grouped composites as XLA's own instruction for it. That leaves the rows of no group
// undefined.
func (in Instr) RaggedDot(x, y, offsets Value) Value {
	lists := [][]int{{0}, {0}, nil}
	if in.Name() == GroupedMatMulName {
		lists = [][]int{{1}, {in.get().attributes.Int("summed")}, {0}}
	}
	return x.b.emit(instr{prim: raggedDotOp, typ: in.get().typ, ints: lists, attributes: x.PrecisionAttributes()}, x, y, GroupSizes(offsets))
}
