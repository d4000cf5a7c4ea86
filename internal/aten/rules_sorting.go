package aten

import "torchtpu-go/internal/hlo"

func init() {
	ruleN("sort", func(c *Call) []hlo.Value {
		x := c.Tensor("self")
		c.StridesLike(0, "self")
		c.StridesLike(1, "self")
		values, indices := sorted(atLeast1D(x), c.Dim("dim", x.Rank()), c.Bool("descending"))
		return []hlo.Value{values.Reshape(x.Dims()...), indices.Reshape(x.Dims()...)}
	})
	ruleN("topk", func(c *Call) []hlo.Value {
		x, k := c.Tensor("self"), c.Int("k")
		c.Require(x.DType() != hlo.Bool, "it takes no bools")
		dim := c.Dim("dim", x.Rank())
		values, indices := sorted(atLeast1D(x), dim, c.Bool("largest"))
		if x.Rank() == 0 {
			c.Require(k == 0 || k == 1, "k is out of range")
			return []hlo.Value{x, indices.Reshape()}
		}
		return []hlo.Value{values.Narrow(dim, 0, k), indices.Narrow(dim, 0, k)}
	})
}

// sorted is a stable sort in which NaN is greater than any number.
func sorted(x hlo.Value, dim int, descending bool) (values, indices hlo.Value) {
	results := hlo.Sort([]hlo.Value{x, x.Iota(dim)}, dim, func(left, right []hlo.Value) hlo.Value {
		low, high := left[0], right[0]
		if descending {
			low, high = high, low
		}
		return low.Lt(high).Or(high.IsNaN().And(low.IsNaN().Not()))
	})
	return results[0], results[1].Convert(hlo.Int64)
}
