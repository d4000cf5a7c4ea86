package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The shim sends only plain calls. The leading dimensions are never flattened, so their padding can stay where it is.
func init() {
	aten.RegisterOwn("aten::linear", func(c *aten.Call) []hlo.Value {
		x, weight := factors(c, "input", "weight")
		c.Require(x.Rank() >= 2 && weight.Rank() == 2, "it takes a matrix of weights, and at least a matrix of inputs")
		y := x.Dot(weight, hlo.Contraction{Left: []int{x.Rank() - 1}, Right: []int{1}})
		if c.Has("bias") {
			y = y.Add(aten.Widened(c.Tensor("bias")).BroadcastTo(y.Dims()))
		}
		return []hlo.Value{c.Narrowed(y)}
	}).Heavy()

	// The input and the weight are absent if the other's gradient is not wanted.
	aten.RegisterOwn("aten::linear_backward", func(c *aten.Call) []hlo.Value {
		grad, wanted, gradients := c.Tensor("grad_output"), c.Ints("output_mask"), make([]hlo.Value, 3)
		last := grad.Rank() - 1
		leading := hlo.Range(0, last)
		if wanted[0] != 0 {
			gradients[0] = grad.Dot(c.Tensor("weight"), hlo.Contraction{Left: []int{last}, Right: []int{0}})
		}
		if wanted[1] != 0 {
			gradients[1] = grad.Dot(c.Tensor("self"), hlo.Contraction{Left: leading, Right: leading})
		}
		if wanted[2] != 0 {
			gradients[2] = aten.Widened(grad).Sum(leading...)
		}
		c.NarrowDType = grad.DType()
		return allNarrowed(c, gradients...)
	}).Heavy()
}
