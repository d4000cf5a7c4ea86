package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The shim sends only plain calls that need no gradient. They get the matmul that PyTorch's composite would ask for.
func init() {
	aten.RegisterOwn("aten::linear", func(c *aten.Call) []hlo.Value {
		x, weight := factors(c, "input", "weight")
		c.Require(x.Rank() >= 2 && weight.Rank() == 2, "it takes a matrix of weights, and at least a matrix of inputs")
		leading := x.Dims()[:x.Rank()-1]
		y := x.Reshape(hlo.Product(leading), x.Dim(x.Rank()-1)).MatMul(weight.Transpose(1, 0))
		if c.Has("bias") {
			y = y.Add(aten.Widened(c.Tensor("bias")).BroadcastTo(y.Dims()))
		}
		return []hlo.Value{c.Narrowed(y).Reshape(append(slices.Clone(leading), weight.Dim(0))...)}
	}).Heavy()
}
