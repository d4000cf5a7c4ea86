package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The smooth activations. The piecewise ones are in rectifier.go.
func init() {
	aten.Unary("sigmoid", aten.ToFloat, hlo.Value.Logistic)
	aten.Pointwise("sigmoid_backward", 2, aten.OnInexact, func(c *aten.Call, x []hlo.Value) hlo.Value {
		grad, y := x[0], x[1]
		if c.NarrowDType == hlo.Float16 {
			// PyTorch widens only bfloat16 here.
			return c.Rounded(grad.Mul(c.Rounded(y.Neg().Add(1)))).Mul(y)
		}
		if y.DType().IsComplex() {
			return grad.Mul(y.Neg().Add(1).Mul(y).Conj())
		}
		return grad.Mul(y.Neg().Add(1)).Mul(y)
	})
	aten.Binary("tanh_backward", aten.OnInexact, func(grad, y hlo.Value) hlo.Value {
		if y.DType().IsComplex() {
			return grad.Mul(y.Const(1).Sub(y.Square()).Conj())
		}
		// Near ±1, the rounding of y² would be much of 1 - y².
		return grad.Mul(y.Const(1).Sub(y).Mul(y.Add(1)))
	})
	aten.Unary("silu", aten.OnInexact, func(x hlo.Value) hlo.Value { return x.Div(x.Neg().Exp().Add(1)) })
	aten.Binary("silu_backward", aten.OnInexact, func(grad, x hlo.Value) hlo.Value {
		gate := x.Logistic()
		return grad.Mul(gate).Mul(x.Mul(gate.Neg().Add(1)).Add(1))
	})

	aten.Pointwise("gelu", 1, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value {
		gate, _ := geluGate(c, x[0])
		return x[0].Mul(gate)
	})
	aten.Pointwise("gelu_backward", 2, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value {
		gate, slope := geluGate(c, x[1])
		return x[0].Mul(gate.Add(x[1].Mul(slope)))
	})

	aten.Unary("mish", aten.OnFloats, func(x hlo.Value) hlo.Value { return x.Mul(x.Exp().Log1p().Tanh()) })
	gradientOp("mish_backward", func(_ *aten.Call, grad, x hlo.Value) hlo.Value {
		gate := x.Exp().Log1p().Tanh()
		return grad.Mul(gate.Add(x.Mul(x.Logistic()).Mul(gate.Square().Neg().Add(1))))
	})
	aten.Pointwise("softplus", 1, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value {
		beta := c.Scalar("beta", x[0].DType())
		steep := x[0].Mul(beta)
		return steep.Gt(c.Scalar("threshold", steep.DType())).Select(x[0], steep.Exp().Log1p().Div(beta))
	})
	gradientOp("softplus_backward", func(c *aten.Call, grad, x hlo.Value) hlo.Value {
		steep := x.Mul(c.Scalar("beta", x.DType()))
		return steep.Gt(c.Scalar("threshold", x.DType())).Select(grad, grad.Mul(steep.Logistic()))
	})
	aten.RegisterN("log_sigmoid_forward", func(c *aten.Call) []hlo.Value {
		x := c.RealOpMath("self")
		decay := x.Abs().Neg().Exp()
		return []hlo.Value{c.Narrowed(x.Min(0).Sub(decay.Log1p())), c.Narrowed(decay)}
	})
	aten.Register("log_sigmoid_backward", func(c *aten.Call) hlo.Value {
		x := c.Promote(aten.OnFloats, 1, 0)
		// PyTorch takes this from the buffer that the forward op saved, and so rounded.
		decay := c.Rounded(x[0].Abs().Neg().Exp())
		return x[1].Mul(x[0].Lt(0).Select(1, decay).Div(decay.Add(1)))
	})
	aten.Pointwise("logit", 1, aten.ToRealFloat, func(c *aten.Call, x []hlo.Value) hlo.Value {
		low, high := logitBounds(c)
		p := x[0].Lt(low).Select(low, x[0].Min(high))
		return c.Rounded(p.Div(c.Rounded(p.Const(1).Sub(p)))).Log()
	})
	gradientOp("logit_backward", func(c *aten.Call, grad, x hlo.Value) hlo.Value {
		low, high := logitBounds(c)
		slope := x.Lt(0).Or(x.Gt(1)).Select(math.NaN(), grad.Div(c.Rounded(x.Mul(c.Rounded(x.Const(1).Sub(x))))))
		return x.Lt(low).Or(x.Gt(high)).Select(0, slope)
	})

	aten.Pointwise("elu", 1, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value {
		depth, scale, inputScale := eluFactors(c, x[0].DType())
		return x[0].Lt(0).Select(x[0].Mul(inputScale).Expm1().Mul(depth), x[0].Mul(scale))
	})
	aten.Register("elu_backward", func(c *aten.Call) hlo.Value {
		operands := c.Promote(aten.OnFloats, 0, c.Position("self_or_result"))
		grad, x := operands[0], operands[1]
		depth, scale, inputScale := eluFactors(c, x.DType())
		slope := x.Mul(inputScale).Exp().Mul(depth)
		if c.Bool("is_result") {
			notNegative(c, "alpha")
			slope = x.Add(depth)
		}
		return grad.Mul(x.Le(0).Select(slope.Mul(inputScale), scale))
	})

	aten.Register("glu", func(c *aten.Call) hlo.Value {
		value, gate, _ := gluHalves(c)
		half := *c.View("self")
		half.Sizes = value.Dims()
		c.Follow(&half)
		return value.Mul(gate.Logistic())
	})
	aten.Register("glu_backward", func(c *aten.Call) hlo.Value {
		value, gate, dim := gluHalves(c)
		open := c.Rounded(gate.Logistic())
		grad := c.RealOpMath("grad_output").BroadcastTo(value.Dims()).Mul(open)
		return hlo.Concat(dim, grad, grad.Mul(value).Mul(open.Neg().Add(1)))
	})
}

// gradientOp registers a backward op on floats, whose first arguments are the gradient and the input.
func gradientOp(names string, formula func(c *aten.Call, grad, x hlo.Value) hlo.Value) {
	aten.Pointwise(names, 2, aten.OnFloats, func(c *aten.Call, x []hlo.Value) hlo.Value { return formula(c, x[0], x[1]) })
}

// logitBounds returns the range that logit clamps to. Without eps, or with a negative one, it has no ends.
func logitBounds(c *aten.Call) (low, high hlo.Value) {
	low = aten.Widened(c.Derive(c.NarrowDType, func(a aten.Args) aten.Arg {
		if eps := a.Get("eps"); eps.Kind != aten.None && eps.AsFloat() >= 0 {
			return *eps
		}
		return aten.FloatArg(math.Inf(-1))
	}))
	return low, c.Rounded(low.Const(1).Sub(low))
}

func eluFactors(c *aten.Call, dtype hlo.DType) (depth, scale, inputScale hlo.Value) {
	scale = c.Scalar("scale", dtype)
	return c.Scalar("alpha", dtype).Mul(scale), scale, c.Scalar("input_scale", dtype)
}

func gluHalves(c *aten.Call) (value, gate hlo.Value, dim int) {
	x := c.RealOpMath("self")
	dim = c.Dim("dim", x.Rank())
	c.Require(x.Rank() > 0 && x.Dim(dim)%2 == 0, "the dimension to halve must be even")
	half := x.Dim(dim) / 2
	return x.Narrow(dim, 0, half), x.Narrow(dim, half, half), dim
}

// geluGate returns the normal distribution function at x, exact or approximate, and its derivative.
func geluGate(c *aten.Call, x hlo.Value) (gate, slope hlo.Value) {
	approximate := c.String("approximate")
	c.Require(approximate == "none" || approximate == "tanh", "approximate cannot be %q", approximate)
	if approximate == "none" {
		return x.Mul(1 / math.Sqrt2).Erf().Add(1).Mul(0.5), x.Square().Mul(-0.5).Exp().Mul(1 / math.Sqrt(2*math.Pi))
	}
	const cubic = 0.044715
	scale := math.Sqrt(2 / math.Pi)
	t := x.Square().Mul(cubic).Add(1).Mul(x).Mul(scale).Tanh()
	return t.Add(1).Mul(0.5), t.Square().Neg().Add(1).Mul(x.Square().Mul(3 * cubic).Add(1)).Mul(0.5 * scale)
}
