package aten

import "torchtpu-go/internal/hlo"

func init() {
	binaryOp("eq", exactAll, hlo.Value.Eq)
	binaryOp("ne", exactAll, hlo.Value.Ne)
	binaryOp("lt", exactReal, hlo.Value.Lt)
	binaryOp("le", exactReal, hlo.Value.Le)
	binaryOp("gt", exactReal, hlo.Value.Gt)
	binaryOp("ge", exactReal, hlo.Value.Ge)
	unaryOp("isnan", exactAll, hlo.Value.IsNaN)

	unaryOp("bitwise_not", onBits, hlo.Value.Not)
	binaryOp("bitwise_and", onBits, hlo.Value.And)
	binaryOp("bitwise_or", onBits, hlo.Value.Or)
	binaryOp("bitwise_xor", onBits, hlo.Value.Xor)
	binaryOp("bitwise_left_shift __lshift__ __ilshift__", onIntegers, hlo.Value.ShiftLeft)
	binaryOp("bitwise_right_shift __rshift__ __irshift__", onIntegers, hlo.Value.ShiftRight)

	unaryOp("logical_not", exactAll, func(x hlo.Value) hlo.Value { return x.Eq(0) })
	binaryOp("logical_and", exactAll, func(x, y hlo.Value) hlo.Value { return x.Ne(0).And(y.Ne(0)) })
	binaryOp("logical_or", exactAll, func(x, y hlo.Value) hlo.Value { return x.Ne(0).Or(y.Ne(0)) })
	binaryOp("logical_xor", exactAll, func(x, y hlo.Value) hlo.Value { return x.Ne(0).Xor(y.Ne(0)) })

	binaryOp("maximum", exactReal, hlo.Value.Max)
	binaryOp("minimum", exactReal, hlo.Value.Min)
	pointwise("clamp_min", 2, exactReal, func(c *Call, x []hlo.Value) hlo.Value { return x[0].Max(c.ScalarAt(1, x[0].DType())) })
	pointwise("clamp_max", 2, exactReal, func(c *Call, x []hlo.Value) hlo.Value { return x[0].Min(c.ScalarAt(1, x[0].DType())) })
	rule("clamp", func(c *Call) hlo.Value {
		given := []int{0}
		for _, name := range []string{"min", "max"} {
			if c.Has(name) {
				given = append(given, c.position(name))
			}
		}
		x := c.Promote(exactReal, given...)[0]
		c.Require(len(given) > 1 && x.DType() != hlo.Bool, "it needs a bound, and numbers to clamp")
		if c.Has("min") {
			x = x.Max(c.Scalar("min", x.DType()))
		}
		if c.Has("max") {
			x = x.Min(c.Scalar("max", x.DType()))
		}
		return x
	})

	rule("where", func(c *Call) hlo.Value {
		condition := c.Tensor("condition")
		if condition.DType() != hlo.Bool {
			decline("its condition is not bool")
		}
		c.follow(c.View("condition"))
		x := c.Promote(exactAll, 1, 2)
		c.Require(c.DType(x[0].DType()) == x[0].DType(), "out must be %v", x[0].DType())
		return condition.Select(x[0], x[1])
	})
	rule("masked_fill", func(c *Call) hlo.Value {
		x := c.Tensor("self")
		c.Require(len(c.View("value").Sizes) == 0, "value must have no dimensions")
		return c.Tensor("mask").Select(c.Scalar("value", x.DType()), x)
	})
	rule("isin", func(c *Call) hlo.Value {
		c.Require(notBool(c.args.At(0).DType()) && notBool(c.args.At(1).DType()), "it takes no bools")
		x := c.Promote(exactReal, 0, 1)
		c.pointwise = nil
		found := x[0].Unsqueeze(x[0].Rank()).Eq(x[1].Flatten()).Any(x[0].Rank())
		if c.Bool("invert") {
			return found.Not()
		}
		return found
	})
	ruleN("equal", func(c *Call) []hlo.Value {
		c.Return(0, BoolArg(len(c.Measured()) > 0 && c.Measured()[0] != 0))
		return []hlo.Value{{}}
	}).Measuring(func(c *Call) hlo.Value {
		x := c.Promote(exactAll, 0, 1)
		if !x[0].Type().Equal(x[1].Type()) {
			return hlo.Value{}
		}
		return x[0].Eq(x[1]).All(x[0].AllDims()...)
	})
}
