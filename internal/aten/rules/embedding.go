package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("embedding", func(c *aten.Call) hlo.Value {
		weight := c.Tensor("weight")
		c.Require(weight.Rank() == 2, "weight must have two dimensions")
		return weight.Gather([]int{0}, checkedIndex(c, c.Tensor("indices"), weight, 0, fault.Index))
	})
	aten.Register("embedding_dense_backward", func(c *aten.Call) hlo.Value { return tableGradient(c, c.OpMath("grad_output")) })

	aten.Register("embedding_renorm", func(c *aten.Call) hlo.Value {
		table, indices := c.Tensor("self"), c.Tensor("indices").Flatten()
		c.Require(table.Rank() == 2 && table.DType().IsFloat(), "the table cannot be %v", table.Type())
		indices = indices.Lt(0).Select(indices.Add(table.Size(0).Convert(indices.DType())), indices)
		indices = checkedIndex(c, indices, table, 0, fault.Index)
		rows := aten.Widened(table.Gather([]int{0}, indices))
		norms := reduction{x: rows.Abs(), dims: []int{1}, keepdim: true}.norm(c.Float("norm_type"))
		norms, limit := aten.Widened(norms.Convert(table.DType())), c.Scalar("max_norm", rows.DType())
		rows = norms.Gt(limit).Select(rows.Mul(limit.Div(norms.Add(1e-7))), rows)
		return table.Scatter([]int{0}, []hlo.Value{indices}, rows.Convert(table.DType()), hlo.Replace)
	}).Fixed("norm_type")
}

// tableGradient sums the gradient of each of the indices into its row.
func tableGradient(c *aten.Call, grad hlo.Value) hlo.Value {
	indices := c.Tensor("indices")
	table := c.Zeros(grad.DType(), c.Int("num_weights"), grad.Dim(grad.Rank()-1))
	// An index out of range drops its row.
	rows := []hlo.Value{indices.Eq(c.Int("padding_idx")).Select(-1, indices).Convert(indexType(table.Dim(0)))}
	table = table.Scatter([]int{0}, rows, grad, hlo.Value.Add)
	if !c.Bool("scale_grad_by_freq") {
		return table
	}
	uses := c.Zeros(hlo.Int32, table.Dim(0)).Scatter([]int{0}, rows, c.Bits(hlo.Int32, 1), hlo.Value.Add)
	return table.Div(uses.Max(1).Convert(table.DType()).Unsqueeze(1))
}
