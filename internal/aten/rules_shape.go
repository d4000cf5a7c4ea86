package aten

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

func init() {
	rule("cat", func(c *Call) hlo.Value {
		parts, dtype := c.Tensors("tensors"), hlo.Invalid
		for _, x := range parts {
			c.Require(x.Rank() > 0, "a tensor with no dimensions cannot be joined")
			dtype = promoteTypes(dtype, x.DType())
		}
		c.Require(category(c.DType(dtype)) >= category(dtype), "out cannot hold %v", dtype)
		dtype = c.DType(dtype)
		// An empty vector may stand beside tensors of any shape.
		parts = slices.DeleteFunc(parts, func(x hlo.Value) bool { return slices.Equal(x.Dims(), []int{0}) })
		if len(parts) == 0 {
			return c.Zeros(dtype, 0)
		}
		for i, x := range parts {
			parts[i] = x.Convert(dtype)
		}
		if !slices.ContainsFunc(c.Views("tensors"), func(v *tensor.View) bool { return !suggestsChannelsLast(v) }) {
			c.Order(0, channelsLast(parts[0].Rank()))
		}
		return hlo.Concat(c.Dim("dim", parts[0].Rank()), parts...)
	})

	rule("flip", func(c *Call) hlo.Value {
		x := c.Tensor("self")
		c.StridesLike(0, "self")
		return x.Reverse(c.Dims("dims", x.Rank())...)
	})

	for name, keeps := range map[string]func(hlo.Value, hlo.Operand) hlo.Value{"tril": hlo.Value.Le, "triu": hlo.Value.Ge} {
		rule(name, func(c *Call) hlo.Value {
			x := c.Tensor("self")
			above := x.Iota(x.Rank() - 1).Sub(x.Iota(x.Rank() - 2)).Convert(hlo.Int64)
			return keeps(above, c.Scalar("diagonal", hlo.Int64)).Select(x, 0)
		}).Varying("diagonal")
	}
}
