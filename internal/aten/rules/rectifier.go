package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Unary("relu", aten.Promotion{Accepts: func(d hlo.DType) bool { return aten.OnReals.Accepts(d) && !d.IsFloat8() }, Exact: true}, func(x hlo.Value) hlo.Value { return atLeast(x, x.Const(0)) })
	aten.Register("threshold_backward", func(c *aten.Call) hlo.Value {
		x := c.Promote(aten.OnReals, 1, 0)
		return isAtMost(x[0], c.Scalar("threshold", x[0].DType())).Select(0, x[1])
	})
	aten.Pointwise("threshold", 1, aten.OnReals, func(c *aten.Call, x []hlo.Value) hlo.Value {
		return isAtMost(x[0], c.Scalar("threshold", x[0].DType())).Select(c.Scalar("value", x[0].DType()), x[0])
	})

	aten.Pointwise("leaky_relu", 1, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value {
		return leaking(x[0], x[0], c.Scalar("negative_slope", x[0].DType()))
	})
	aten.Register("leaky_relu_backward", func(c *aten.Call) hlo.Value {
		if c.Bool("self_is_result") {
			notNegative(c, "negative_slope")
		}
		x := c.Promote(aten.OnFloats, 1, 0)
		return leaking(x[0], x[1], c.Scalar("negative_slope", x[0].DType()))
	})
	aten.Register("_prelu_kernel", func(c *aten.Call) hlo.Value {
		x := c.RealOpMath("self")
		c.StridesLike(0, "self")
		return leaking(x, x, c.RealOpMath("weight").BroadcastTo(x.Dims()))
	})
	aten.RegisterN("_prelu_kernel_backward", func(c *aten.Call) []hlo.Value {
		operands := hlo.Broadcast(c.Promote(aten.OnFloats, 1, 2, 0)...)
		x, weight, grad := operands[0], operands[1], operands[2]
		return []hlo.Value{c.Narrowed(leaking(x, grad, weight)), c.Narrowed(x.Gt(0).Select(0, x.Mul(grad)))}
	})
	aten.Register("rrelu_with_noise", func(c *aten.Call) hlo.Value {
		x := c.RealOpMath("self")
		c.Require(slices.Equal(c.View("noise").Sizes, x.Dims()), "the noise and the input differ in size")
		c.EachCall("lower must not exceed upper", func(a aten.Args) bool { return a.Get("lower").AsFloat() <= a.Get("upper").AsFloat() })
		lower, upper := c.Scalar("lower", x.DType()), c.Scalar("upper", x.DType())
		if !c.Bool("training") {
			return leaking(x, x, lower.Add(upper).Mul(0.5))
		}
		slopes := c.Narrowed(between(lower, upper, unitInterval(c.RandomKey(), x.DType(), x.Dims())))
		noise := x.Le(0).Select(slopes, 1)
		c.Update("noise", noise)
		return x.Mul(aten.Widened(noise))
	})

	aten.Register("hardtanh", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		c.Require(aten.OnReals.Accepts(x.DType()), "it is not defined on %v", x.DType())
		if x.DType().IsUnsigned() {
			notNegative(c, "min_val")
			notNegative(c, "max_val")
		}
		c.StridesLike(0, "self")
		return atMost(atLeast(x, c.Scalar("min_val", x.DType())), c.Scalar("max_val", x.DType()))
	})
	gradientOp("hardtanh_backward", func(c *aten.Call, grad, x hlo.Value) hlo.Value {
		return isAtMost(x, c.Scalar("min_val", x.DType())).Or(isAtLeast(x, c.Scalar("max_val", x.DType()))).Select(0, grad)
	})
	aten.Unary("hardsigmoid", aten.OnFloats, hardSigmoid)
	gradientOp("hardsigmoid_backward", func(_ *aten.Call, grad, x hlo.Value) hlo.Value { return x.Abs().Lt(3).Select(grad.Div(6), 0) })
	aten.Unary("hardswish", aten.OnFloats, func(x hlo.Value) hlo.Value { return x.Mul(hardSigmoid(x)) })
	gradientOp("hardswish_backward", func(_ *aten.Call, grad, x hlo.Value) hlo.Value {
		return x.Le(-3).Select(0, x.Lt(3).Select(grad.Mul(x.Div(3).Add(0.5)), grad))
	})

	aten.Pointwise("hardshrink", 1, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value { return isAtMost(x[0].Abs(), shrinkage(c)).Select(0, x[0]) })
	aten.Pointwise("softshrink", 1, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value {
		notNegative(c, "lambd")
		lambda := shrinkage(c)
		return x[0].Abs().Le(lambda).Select(0, x[0].Sub(x[0].Sign().Mul(lambda)))
	})
	gradientOp("hardshrink_backward softshrink_backward", func(c *aten.Call, grad, x hlo.Value) hlo.Value {
		return isAtMost(x.Abs(), shrinkage(c)).Select(0, grad)
	})
}

// leaking scales y by the slope wherever x is not positive.
func leaking(x, y, slope hlo.Value) hlo.Value { return x.Gt(0).Select(y, y.Mul(slope)) }

func hardSigmoid(x hlo.Value) hlo.Value { return x.Add(3).Max(0).Min(6).Div(6) }

// shrinkage returns lambd, which PyTorch rounds to the tensor's own dtype.
func shrinkage(c *aten.Call) hlo.Value { return aten.Widened(c.Scalar("lambd", c.NarrowDType)) }
