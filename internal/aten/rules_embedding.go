package aten

import (
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	rule("embedding", func(c *Call) hlo.Value {
		weight := c.Tensor("weight")
		c.Require(weight.Rank() == 2, "weight must have two dimensions")
		return weight.Gather([]int{0}, checkedIndex(c, c.Tensor("indices"), weight, 0, fault.Index))
	})
	rule("embedding_dense_backward", func(c *Call) hlo.Value {
		grad, indices := c.OpMath("grad_output"), c.Tensor("indices")
		table := c.Zeros(grad.DType(), c.Int("num_weights"), grad.Dim(grad.Rank()-1))
		// An index out of range drops its row.
		rows := []hlo.Value{indices.Eq(c.Int("padding_idx")).Select(-1, indices).Convert(indexType(table.Dim(0)))}
		table = table.Scatter([]int{0}, rows, grad, hlo.Value.Add)
		if !c.Bool("scale_grad_by_freq") {
			return table
		}
		uses := c.Zeros(grad.DType(), table.Dim(0)).Scatter([]int{0}, rows, grad.Const(1), hlo.Value.Add)
		return table.Div(uses.Max(1).Unsqueeze(1))
	})
}
