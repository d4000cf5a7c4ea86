package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("convolution _convolution", func(c *aten.Call) hlo.Value {
		x, weight := c.Tensor("input"), c.Tensor("weight")
		g := geometryOf(c, x, weight)
		c.NarrowDType = x.DType()
		formatConvolved(c, 0)
		var y hlo.Value
		if g.transposed {
			y = g.backward(x, weight, g.output)
		} else {
			y = g.forward(x, weight, g.output)
		}
		if !c.Has("bias") {
			return y
		}
		bias := c.Tensor("bias")
		c.Require(bias.Type().Equal(hlo.Type{DType: x.DType(), Dims: y.Dims()[1:2]}), "bias does not match the output")
		return y.Add(aten.Widened(bias).BroadcastIn(y.Dims(), 1))
	}).Heavy()

	aten.RegisterN("convolution_backward", func(c *aten.Call) []hlo.Value {
		grad, x, weight := c.Tensor("grad_output"), c.Tensor("input"), c.Tensor("weight")
		g := geometryOf(c, x, weight)
		c.Require(slices.Equal(grad.Dims()[2:], g.output), "grad_output does not match the output")
		c.NarrowDType = x.DType()
		formatConvolved(c, 0, 1)
		gradBias := aten.Widened(grad).Sum(hlo.Others(grad.Rank(), 1)...)
		if g.transposed {
			return wanted(c, g.forward(grad, weight, x.Dims()[2:]), g.weightGradient(grad, x), gradBias)
		}
		return wanted(c, g.backward(grad, weight, x.Dims()[2:]), g.weightGradient(x, grad), gradBias)
	}).Heavy()
}

// formatConvolved gives results the operands' memory format. The CPU keeps it for volumes only in
// the dtypes that oneDNN takes.
func formatConvolved(c *aten.Call, results ...int) {
	if input := c.View("input"); len(input.Sizes) == 4 || aten.OpMathType(input.DType) == hlo.Float32 {
		for _, result := range results {
			c.FormatLike(result, "input", "weight")
		}
	}
}

// geometry describes a convolution from a wide side to a narrow one. A transposed one runs it backward.
type geometry struct {
	kernel, strides, padding, dilations []int
	groups                              int
	transposed                          bool
	// output holds the spatial sizes of the op's result.
	output []int
}

func geometryOf(c *aten.Call, x, weight hlo.Value) geometry {
	c.Require(x.Rank() == weight.Rank() && x.Rank() > 2, "input and weight must have one rank of at least three")
	if x.DType().IsComplex() {
		aten.Decline("PyTorch splits complex convolutions into real ones before they get here")
	}
	c.Require(x.DType() == weight.DType() && aten.OnReals.Accepts(x.DType()), "%v and %v cannot be convolved", x.DType(), weight.DType())
	rank := x.Rank() - 2
	g := geometry{
		kernel: weight.Dims()[2:], strides: c.IntsOf("stride", rank), padding: c.IntsOf("padding", rank),
		dilations: c.IntsOf("dilation", rank), groups: c.Int("groups"), transposed: c.Bool("transposed"),
	}
	c.Require(x.DType().IsFloat() || x.DType() == hlo.Int64 || !g.transposed && slices.Max(g.dilations) == 1, "it cannot spread %v", x.DType())
	if x.Dim(1) == 0 {
		aten.Decline("the input has no channels")
	}
	g.output = hlo.Window{Sizes: g.kernel, Strides: g.strides, Dilations: g.dilations, Low: g.padding, High: g.padding}.Places(x.Dims()[2:])
	if g.transposed {
		for d, extra := range c.IntsOf("output_padding", rank) {
			c.Require(extra >= 0 && extra < max(g.strides[d], g.dilations[d]), "output_padding is out of range")
			g.output[d] = g.covered(d, x.Dim(d+2)) - 2*g.padding[d] + extra
		}
	}
	c.Require(slices.Min(g.padding) >= 0 && slices.Min(g.output) > 0 && g.groups > 0, "the kernel does not fit the input")
	return g
}

// covered returns how many padded elements of the wide side lie under the given number of places.
func (g geometry) covered(d, places int) int {
	return (places-1)*g.strides[d] + (g.kernel[d]-1)*g.dilations[d] + 1
}

// trailingPadding returns the padding after the wide side that yields exactly the narrow side.
func (g geometry) trailingPadding(wide, narrow []int) []int {
	high := make([]int, len(wide))
	for d := range high {
		high[d] = g.covered(d, narrow[d]) - wide[d] - g.padding[d]
	}
	return high
}

func (g geometry) ones() []int { return hlo.Repeat(1, len(g.kernel)) }

func (g geometry) forward(wide, weight hlo.Value, narrow []int) hlo.Value {
	high := g.padding
	if g.transposed {
		high = g.trailingPadding(wide.Dims()[2:], narrow)
	}
	return correlated(wide, weight, hlo.Convolution{
		Strides: g.strides, InputDilations: g.ones(), KernelDilations: g.dilations,
		Low: g.padding, High: high, FeatureGroups: g.groups, BatchGroups: 1,
	})
}

// backward spreads the narrow side over the wide one, with the kernel reversed and its channels swapped.
func (g geometry) backward(narrow, weight hlo.Value, wide []int) hlo.Value {
	outputs, inputs := weight.Dim(0)/g.groups, weight.Dim(1)
	weight = weight.Reshape(append([]int{g.groups, outputs, inputs}, g.kernel...)...).MoveDim(1, 2).
		Reshape(append([]int{g.groups * inputs, outputs}, g.kernel...)...).Reverse(hlo.Range(2, weight.Rank())...)
	low, high := make([]int, len(wide)), g.trailingPadding(wide, narrow.Dims()[2:])
	for d := range wide {
		reach := (g.kernel[d] - 1) * g.dilations[d]
		low[d], high[d] = reach-g.padding[d], reach-high[d]
	}
	return correlated(narrow, weight, hlo.Convolution{
		Strides: g.ones(), InputDilations: g.strides, KernelDilations: g.dilations,
		Low: low, High: high, FeatureGroups: g.groups, BatchGroups: 1, Purpose: hlo.InputGradient,
	})
}

// correlated is Convolve for integers too, which XLA's backends do not all convolve.
func correlated(x, kernel hlo.Value, conv hlo.Convolution) hlo.Value {
	if x.DType().IsFloat() {
		return x.Convolve(kernel, conv)
	}
	groups, sizes := conv.FeatureGroups, kernel.Dims()[2:]
	for d, dilation := range conv.InputDilations {
		x = zeroPadded(x, d+2, 0, 0, dilation-1)
	}
	x = patches(x, hlo.Window{Sizes: sizes, Strides: conv.Strides, Dilations: conv.KernelDilations, Low: conv.Low, High: conv.High})
	batch, places, taps := x.Dim(0), x.Dims()[kernel.Rank():], hlo.Product(kernel.Dims()[1:])
	products := kernel.Reshape(groups, kernel.Dim(0)/groups, taps).Dot(x.Reshape(batch, groups, taps, hlo.Product(places)),
		hlo.Contraction{LeftBatch: []int{0}, RightBatch: []int{1}, Left: []int{2}, Right: []int{2}})
	return products.MoveDim(2, 0).Reshape(append([]int{batch, kernel.Dim(0)}, places...)...)
}

// weightGradient slides the narrow side over the wide one, and sums over the batch.
func (g geometry) weightGradient(wide, narrow hlo.Value) hlo.Value {
	return wide.MoveDim(0, 1).Convolve(narrow.MoveDim(0, 1), hlo.Convolution{
		Strides: g.dilations, InputDilations: g.ones(), KernelDilations: g.strides,
		Low: g.padding, High: g.trailingPadding(wide.Dims()[2:], narrow.Dims()[2:]), FeatureGroups: 1, BatchGroups: g.groups,
		Purpose: hlo.WeightGradient,
	}).MoveDim(0, 1)
}
