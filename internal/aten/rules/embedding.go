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
	aten.Register("embedding_dense_backward", func(c *aten.Call) hlo.Value {
		return tableGradient(c, c.OpMath("grad_output"), c.View("grad_output").DType)
	})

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

// tableGradient sums the gradient of each of the indices into its row. The result may already have the table's dtype.
func tableGradient(c *aten.Call, grad hlo.Value, dtype hlo.DType) hlo.Value {
	indices := c.Tensor("indices")
	count, width := c.Int("num_weights"), grad.Dim(grad.Rank()-1)
	// An index out of range drops its row.
	rows := indices.Eq(c.Int("padding_idx")).Select(-1, indices).Convert(indexType(count))
	sum := func(count int, rows, grad hlo.Value) hlo.Value {
		table := c.Zeros(grad.DType(), count, width).Scatter([]int{0}, []hlo.Value{rows}, grad, hlo.Value.Add)
		if !c.Bool("scale_grad_by_freq") {
			return table
		}
		uses := c.Zeros(hlo.Int32, count).Scatter([]int{0}, []hlo.Value{rows}, c.Bits(hlo.Int32, 1), hlo.Value.Add)
		return table.Div(uses.Max(1).Convert(table.DType()).Unsqueeze(1))
	}
	tokens := rows.Type().Elements()
	if dtype == grad.DType() || tokens == 0 || 2*tokens >= count {
		return sum(count, rows, grad)
	}
	// A float32 sum of the whole table would be twice its size. So the last use of each row collects that row's sum.
	rows = rows.Flatten()
	uses, isInTable := c.Iota(hlo.Int32, rows.Dims(), 0), rows.Ge(0).And(rows.Lt(count))
	lastUses := c.Zeros(hlo.Int32, count).Scatter([]int{0}, []hlo.Value{rows}, uses, hlo.Value.Max)
	collectors := isInTable.Select(lastUses.Gather([]int{0}, rows), -1)
	sums := sum(tokens, collectors, grad.Reshape(tokens, width)).Convert(dtype)
	return c.Zeros(dtype, count, width).Scatter([]int{0}, []hlo.Value{collectors.Eq(uses).Select(rows, -1)}, sums, hlo.Replace)
}
