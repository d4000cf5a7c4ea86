package hlo

import (
	"fmt"
	"slices"
)

var (
	dotOp = &primitive{name: "stablehlo.dot_general", pad: padDot, attributes: func(_ *Func, in *instr) string {
		return fmt.Sprintf("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = %s, rhs_batching_dimensions = %s, "+
			"lhs_contracting_dimensions = %s, rhs_contracting_dimensions = %s>, %s",
			bracketed(in.ints[0]), bracketed(in.ints[1]), bracketed(in.ints[2]), bracketed(in.ints[3]), in.text)
	}}
	convolutionOp = &primitive{name: "stablehlo.convolution", extents: []int{3, 4}, pad: padConvolution, attributes: func(f *Func, in *instr) string {
		spatial := join(Range(0, len(in.ints[0])), func(d int) string { return fmt.Sprint(d) })
		return fmt.Sprintf("%s, padding = %s, dimension_numbers = #stablehlo.conv<[b, f, %[3]s]x[o, i, %[3]s]->[b, f, %[3]s]>, "+
			"feature_group_count = %d : i64, batch_group_count = %d : i64, %s",
			arrays("window_strides", "lhs_dilation", "rhs_dilation")(f, in), paddingPairs(in.ints[3], in.ints[4]),
			spatial, in.ints[5][0], in.ints[5][1], in.text)
	}}
)

func (b *Builder) precisionConfig() string {
	return fmt.Sprintf("precision_config = [#stablehlo<precision %[1]v>, #stablehlo<precision %[1]v>]", b.Precision)
}

// accumulator returns the type in which products of d are summed and returned.
func accumulator(d DType) DType {
	if d.IsFloat() && d.Size() < 4 {
		return Float32
	}
	return d
}

// Contraction pairs dimensions of a product's left and right operands.
type Contraction struct {
	LeftBatch, RightBatch, Left, Right []int
}

// Dot multiplies x and y. The result has the batch dimensions, then the free ones of x, then those
// of y. Narrow floats give a Float32 result.
func (x Value) Dot(y Value, c Contraction) Value {
	x.requireDims(slices.Concat(c.LeftBatch, c.Left)...)
	y.requireDims(slices.Concat(c.RightBatch, c.Right)...)
	require(x.DType() == y.DType() && numeric(x.DType()) &&
		slices.Equal(Pick(x.Dims(), c.LeftBatch), Pick(y.Dims(), c.RightBatch)) &&
		slices.Equal(Pick(x.Dims(), c.Left), Pick(y.Dims(), c.Right)), "%v and %v cannot be multiplied", x.Type(), y.Type())
	left, right := Others(x.Rank(), slices.Concat(c.LeftBatch, c.Left)...), Others(y.Rank(), slices.Concat(c.RightBatch, c.Right)...)
	dims := slices.Concat(Pick(x.Dims(), c.LeftBatch), Pick(x.Dims(), left), Pick(y.Dims(), right))
	if x.IsEmpty() {
		return x.b.Zeros(accumulator(x.DType()), dims...)
	}
	if x.DType().IsInteger() && x.DType().Size() == 8 {
		// A TPU has no 64-bit integer product, so it is spelled out. XLA fuses the terms into the sum.
		terms := slices.Concat(dims, Pick(x.Dims(), c.Left))
		batch, split, summed := len(c.LeftBatch), len(c.LeftBatch)+len(left), Range(len(dims), len(terms))
		x = x.Transpose(slices.Concat(c.LeftBatch, left, c.Left)...).BroadcastIn(terms, slices.Concat(Range(0, split), summed)...)
		y = y.Transpose(slices.Concat(c.RightBatch, right, c.Right)...).BroadcastIn(terms, slices.Concat(Range(0, batch), Range(split, len(terms)))...)
		return x.Mul(y).Sum(summed...)
	}
	return x.b.emit(instr{
		prim: dotOp, typ: Type{accumulator(x.DType()), dims},
		ints: [][]int{c.LeftBatch, c.RightBatch, c.Left, c.Right}, text: x.b.precisionConfig(),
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

// Convolution describes how a kernel slides. Each list has one entry for each spatial dimension.
type Convolution struct {
	Strides, InputDilations, KernelDilations []int
	Low, High                                []int
	FeatureGroups, BatchGroups               int
}

// Convolve correlates x [batch, in, spatial...] with kernel [out, in/FeatureGroups, spatial...].
// Narrow floats give a Float32 result.
func (x Value) Convolve(kernel Value, c Convolution) Value {
	require(x.Rank() > 2 && kernel.Rank() == x.Rank() && len(c.InputDilations) == x.Rank()-2 &&
		x.DType() == kernel.DType() && x.DType().IsInexact() &&
		min(c.FeatureGroups, c.BatchGroups) == 1 && x.Dim(1) == kernel.Dim(1)*c.FeatureGroups &&
		kernel.Dim(0)%(c.FeatureGroups*c.BatchGroups) == 0 && x.Dim(0)%c.BatchGroups == 0,
		"%v and %v cannot be convolved in %d groups", x.Type(), kernel.Type(), c.FeatureGroups*c.BatchGroups)
	places := Window{kernel.Dims()[2:], c.Strides, c.KernelDilations, c.Low, c.High}.Places(dilated(x.Dims()[2:], c.InputDilations))
	result := Type{accumulator(x.DType()), append([]int{x.Dim(0) / c.BatchGroups, kernel.Dim(0)}, places...)}
	if x.IsEmpty() {
		return x.b.Zeros(result.DType, result.Dims...)
	}
	return x.b.emit(instr{
		prim: convolutionOp, typ: result, text: x.b.precisionConfig(),
		ints: [][]int{c.Strides, c.InputDilations, c.KernelDilations, c.Low, c.High, {c.FeatureGroups, c.BatchGroups}},
	}, x, kernel)
}

// dilated returns the sizes of an input once its elements are set apart.
func dilated(dims, dilations []int) []int {
	sizes := make([]int, len(dims))
	for d, dilation := range dilations {
		require(dilation > 0, "the input dilation is not positive")
		sizes[d] = max((dims[d]-1)*dilation+1, 0)
	}
	return sizes
}

// Both sides are masked wherever they are summed over. Padding would misalign groups, so those are fixed.
func padConvolution(p *padder, in *instr, operands []Value) []Value {
	input, weight, summed := in.operands[0], in.operands[1], operands[0].AllDims()[1:]
	p.requireFixedList(3)
	if featureGroups := in.ints[5][0]; featureGroups > 1 {
		p.requireFixed(input, 1)
		p.requireFixed(weight, 0, 1)
	}
	if batchGroups := in.ints[5][1]; batchGroups > 1 {
		p.requireFixed(input, 0)
		p.requireFixed(weight, 0)
		p.requireFixed(p.id, 0)
	}
	x, kernel, rebuilt := p.masked(input, summed, 0), p.masked(weight, summed, 0), *in
	w := Window{Sizes: kernel.Dims()[2:], Strides: in.ints[0], Dilations: in.ints[2], Low: in.ints[3]}
	dims, spread := p.paddedDims(p.id), dilated(x.Dims()[2:], in.ints[1])
	w.High = w.reaching(dims[2:], spread)
	rebuilt.typ.Dims, rebuilt.ints = append(dims[:2], w.Places(spread)...), slices.Clone(in.ints)
	rebuilt.ints[4] = w.High
	return []Value{p.b.emit(rebuilt, x, kernel)}
}

// ProductDTypes returns the dtype of the operands of each product and convolution.
func (f *Func) ProductDTypes() (dtypes []DType) {
	for _, in := range f.instrs {
		if in.prim == dotOp || in.prim == convolutionOp {
			dtypes = append(dtypes, f.instrs[in.operands[0]].typ.DType)
		}
	}
	return dtypes
}
