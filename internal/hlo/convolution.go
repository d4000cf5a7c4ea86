package hlo

import (
	"fmt"
	"slices"
)

var (
	convolutionOp = &primitive{name: ConvolutionName, isComposite: true, body: convolveOp, extents: []int{3, 4}, pad: padConvolution}
	convolveOp    = &primitive{name: "stablehlo.convolution", extents: []int{3, 4}, pad: padConvolution, render: func(f *Func, in *instr) string {
		spatial := join(Range(0, len(in.ints[0])), func(d int) string { return fmt.Sprint(d) })
		return fmt.Sprintf("%s, padding = %s, dimension_numbers = #stablehlo.conv<[b, f, %[3]s]x[o, i, %[3]s]->[b, f, %[3]s]>, "+
			"feature_group_count = %d : i64, batch_group_count = %d : i64, %s",
			arrays("window_strides", "lhs_dilation", "rhs_dilation")(f, in), paddingPairs(in.ints[3], in.ints[4]),
			spatial, in.ints[5][0], in.ints[5][1], in.precisionConfig())
	}}
)

// Convolution describes how a kernel slides. Each list has one entry for each spatial dimension.
type Convolution struct {
	Strides, InputDilations, KernelDilations []int
	Low, High                                []int
	FeatureGroups, BatchGroups               int
	Purpose                                  Purpose
}

// Purpose says what a convolution was built as. It changes nothing of the result, but a library has a
// kernel of its own for each.
type Purpose int

const (
	Forward Purpose = iota
	InputGradient
	WeightGradient
)

// Convolution returns a copy of the description of a convolution.
func (in Instr) Convolution() Convolution {
	list := func(i int) []int { return slices.Clone(in.get().ints[i]) }
	last := list(5)
	return Convolution{list(0), list(1), list(2), list(3), list(4), last[0], last[1], Purpose(last[2])}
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
		prim: convolutionOp, typ: result, attributes: x.PrecisionAttributes(),
		ints: [][]int{c.Strides, c.InputDilations, c.KernelDilations, c.Low, c.High, {c.FeatureGroups, c.BatchGroups, int(c.Purpose)}},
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
