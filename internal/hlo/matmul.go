package hlo

import (
	"fmt"
	"slices"
)

var (
	matmulOp = &primitive{name: MatMulName, isComposite: true, body: dotOp, pad: padDot}
	dotOp    = &primitive{name: "stablehlo.dot_general", pad: padDot, render: func(_ *Func, in *instr) string {
		return fmt.Sprintf("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = %s, rhs_batching_dimensions = %s, "+
			"lhs_contracting_dimensions = %s, rhs_contracting_dimensions = %s>, %s",
			bracketed(in.ints[0]), bracketed(in.ints[1]), bracketed(in.ints[2]), bracketed(in.ints[3]), in.precisionConfig())
	}}
)

const precisionAttribute = "precision"

func (b *Builder) precision() Attributes {
	return Attributes{IntAttribute(precisionAttribute, int(b.Precision))}
}

// PrecisionAttributes holds the builder's precision, unless one pass takes all the bits of x. The programs of a narrow model are then the
// same at any setting.
func (x Value) PrecisionAttributes() Attributes {
	if d := x.DType(); d == BFloat16 || d.Size() == 1 {
		return Attributes{IntAttribute(precisionAttribute, int(Default))}
	}
	return x.b.precision()
}

// Precision returns that of a matmul or a convolution.
func (in Instr) Precision() Precision { return Precision(in.get().attributes.Int(precisionAttribute)) }

func (in *instr) precisionConfig() string {
	precision := Precision(in.attributes.Int(precisionAttribute))
	return fmt.Sprintf("precision_config = [#stablehlo<precision %[1]v>, #stablehlo<precision %[1]v>]", precision)
}

// accumulator returns the type in which the products in a matmul of d are summed and returned.
func accumulator(d DType) DType {
	if d.IsFloat() && d.Size() < 4 {
		return Float32
	}
	return d
}

// Contraction pairs dimensions of a matmul's left and right operands.
type Contraction struct {
	LeftBatch, RightBatch, Left, Right []int
}

// Contraction returns a copy of that of a matmul.
func (in Instr) Contraction() Contraction {
	lists := in.get().ints
	return Contraction{slices.Clone(lists[0]), slices.Clone(lists[1]), slices.Clone(lists[2]), slices.Clone(lists[3])}
}

// Free returns the dimensions of each operand that are neither batched nor summed.
func (c Contraction) Free(leftRank, rightRank int) (left, right []int) {
	return Others(leftRank, slices.Concat(c.LeftBatch, c.Left)...), Others(rightRank, slices.Concat(c.RightBatch, c.Right)...)
}

// resultDims also reports whether the paired dimensions are equal.
func (c Contraction) resultDims(x, y []int) (dims []int, ok bool) {
	left, right := c.Free(len(x), len(y))
	ok = slices.Equal(Pick(x, c.LeftBatch), Pick(y, c.RightBatch)) && slices.Equal(Pick(x, c.Left), Pick(y, c.Right))
	return slices.Concat(Pick(x, c.LeftBatch), Pick(x, left), Pick(y, right)), ok
}

// Dot is the general matmul of x and y. The result has the batch dimensions, then the free ones of x,
// then those of y. Narrow floats give a Float32 result.
func (x Value) Dot(y Value, c Contraction) Value {
	x.requireDims(slices.Concat(c.LeftBatch, c.Left)...)
	y.requireDims(slices.Concat(c.RightBatch, c.Right)...)
	dims, ok := c.resultDims(x.Dims(), y.Dims())
	require(ok && x.DType() == y.DType() && numeric(x.DType()), "%v and %v cannot be multiplied", x.Type(), y.Type())
	if x.IsEmpty() {
		return x.b.Zeros(accumulator(x.DType()), dims...)
	}
	if x.DType().IsInteger() && x.DType().Size() == 8 {
		// Not every backend has a matmul of 64-bit integers, so it is spelled out. XLA fuses the terms into the sum.
		left, right := c.Free(x.Rank(), y.Rank())
		terms := slices.Concat(dims, Pick(x.Dims(), c.Left))
		batch, split, summed := len(c.LeftBatch), len(c.LeftBatch)+len(left), Range(len(dims), len(terms))
		x = x.Transpose(slices.Concat(c.LeftBatch, left, c.Left)...).BroadcastIn(terms, slices.Concat(Range(0, split), summed)...)
		y = y.Transpose(slices.Concat(c.RightBatch, right, c.Right)...).BroadcastIn(terms, slices.Concat(Range(0, batch), Range(split, len(terms)))...)
		return x.Mul(y).Sum(summed...)
	}
	return x.b.emit(instr{
		prim: matmulOp, typ: Type{accumulator(x.DType()), dims},
		ints: [][]int{c.LeftBatch, c.RightBatch, c.Left, c.Right}, attributes: x.PrecisionAttributes(),
	}, x, y)
}

// MatMul multiplies the matrices in the last two dimensions. The leading dimensions must be equal.
func (x Value) MatMul(y Value) Value {
	rank := x.Rank()
	require(rank >= 2 && y.Rank() == rank, "%v and %v are not matrices of one rank", x.Type(), y.Type())
	return x.Dot(y, Contraction{Range(0, rank-2), Range(0, rank-2), []int{rank - 1}, []int{rank - 2}})
}

// Both sides are masked, because zero times a NaN in the padding is NaN.
func padDot(p *padder, in *instr, _ []Value) []Value {
	return padAlike(p, in, []Value{p.masked(in.operands[0], in.ints[2], 0), p.masked(in.operands[1], in.ints[3], 0)})
}
