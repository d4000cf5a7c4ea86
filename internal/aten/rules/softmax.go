package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("_softmax", func(c *aten.Call) hlo.Value {
		return softmaxOver(softmaxOperand(c))
	})
	aten.Register("_log_softmax", func(c *aten.Call) hlo.Value {
		x, dims := softmaxOperand(c)
		x = belowMax(x, dims)
		total := x.Exp().Sum(dims...).Unsqueeze(dims...)
		if slices.Contains(dims, x.Rank()-1) {
			// PyTorch's kernel for the last dimension keeps both of these in the tensor's dtype.
			return x.Sub(c.Rounded(c.Rounded(total).Log()))
		}
		return x.Sub(total.Log())
	})
	aten.Register("_softmax_backward_data", func(c *aten.Call) hlo.Value {
		grad, y, dims := softmaxGradient(c)
		return y.Mul(grad.Sub(grad.Mul(y).Sum(dims...).Unsqueeze(dims...)))
	})
	aten.Register("_log_softmax_backward_data", func(c *aten.Call) hlo.Value {
		grad, y, dims := softmaxGradient(c)
		return grad.Sub(y.Exp().Mul(grad.Sum(dims...).Unsqueeze(dims...)))
	})

	aten.Register("_safe_softmax", func(c *aten.Call) hlo.Value {
		self := c.Tensor("self")
		c.NarrowDType = c.DType(self.DType())
		c.Require(c.NarrowDType.IsFloat(), "it is not defined on %v", c.NarrowDType)
		dims := c.Dims("dim", self.Rank())
		hidden := infinite(self).And(self.Lt(0)).All(dims...).Unsqueeze(dims...)
		return hidden.Select(0, softmaxOver(aten.Widened(self.Convert(c.NarrowDType)), dims))
	})
	aten.Register("_masked_softmax", func(c *aten.Call) hlo.Value {
		x, mask := c.RealOpMath("self"), c.Tensor("mask")
		const ofPadding, ofElements = 1, 2
		kind := c.Int("mask_type")
		c.Require(kind >= 0 && kind <= ofElements, "mask_type cannot be %d", kind)
		switch {
		case x.Rank() != 4 || mask.Rank() != 2 || kind == ofElements:
			c.Require(slices.Equal(mask.Dims(), x.Dims()), "the mask and the input differ in size")
		case kind == ofPadding:
			c.Require(slices.Equal(mask.Dims(), []int{x.Dim(0), x.Dim(2)}), "the mask must be batch by length")
			mask = mask.Unsqueeze(1, 2)
		default:
			c.Require(slices.Equal(mask.Dims(), []int{x.Dim(2), x.Dim(2)}), "the mask must be length by length")
		}
		return softmaxOver(mask.Select(math.Inf(-1), x), maskedSoftmaxDims(c, x))
	})
	aten.Register("_masked_softmax_backward", func(c *aten.Call) hlo.Value {
		grad, y, mask := c.RealOpMath("grad_output"), c.RealOpMath("output"), c.Tensor("mask")
		c.Require(slices.Equal(mask.Dims(), grad.Dims()), "the mask and the gradient differ in size")
		dims := maskedSoftmaxDims(c, y)
		return mask.Select(0, y.Mul(grad.Sub(mask.Select(0, grad.Mul(y)).Sum(dims...).Unsqueeze(dims...))))
	})
}

func softmaxOver(x hlo.Value, dims []int) hlo.Value {
	powers := belowMax(x, dims).Exp()
	return powers.Div(powers.Sum(dims...).Unsqueeze(dims...))
}

func maskedSoftmaxDims(c *aten.Call, x hlo.Value) []int {
	if c.Has("dim") {
		return c.Dims("dim", x.Rank())
	}
	return x.AllDims()[max(x.Rank()-1, 0):]
}

func softmaxOperand(c *aten.Call) (x hlo.Value, dims []int) {
	c.Require(!c.Bool("half_to_float"), "half_to_float is for CUDA alone")
	x = c.RealOpMath("self")
	return x, c.Dims("dim", x.Rank())
}

func softmaxGradient(c *aten.Call) (grad, output hlo.Value, dims []int) {
	grad, output = c.RealOpMath("grad_output"), c.RealOpMath("output")
	c.Require(grad.Type().Equal(output.Type()), "the gradient and the output differ in size")
	return grad, output, c.Dims("dim", grad.Rank())
}

// belowMax shifts x so that its exponential cannot overflow.
func belowMax(x hlo.Value, dims []int) hlo.Value { return x.Sub(x.Amax(dims...).Unsqueeze(dims...)) }
