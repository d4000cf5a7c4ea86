package aten

import (
	"math"

	"torchtpu-go/internal/hlo"
)

func init() {
	unaryOp("relu", onReals, func(x hlo.Value) hlo.Value { return x.Max(0) })
	rule("threshold_backward", func(c *Call) hlo.Value {
		x := c.Promote(onReals, 1, 0)
		return x[0].Le(c.Scalar("threshold", x[0].DType())).Select(0, x[1])
	})
	unaryOp("sigmoid", toFloat, hlo.Value.Logistic)
	binaryOp("sigmoid_backward", onInexact, func(grad, y hlo.Value) hlo.Value { return grad.Mul(y.Neg().Add(1).Mul(y).Conj()) })
	binaryOp("tanh_backward", onInexact, func(grad, y hlo.Value) hlo.Value { return grad.Mul(y.Square().Neg().Add(1).Conj()) })
	unaryOp("silu", onInexact, func(x hlo.Value) hlo.Value { return x.Mul(x.Logistic()) })

	pointwise("gelu", 1, onFloats, func(c *Call, x []hlo.Value) hlo.Value {
		gate, _ := geluGate(c, x[0])
		return x[0].Mul(gate)
	})
	pointwise("gelu_backward", 2, onFloats, func(c *Call, x []hlo.Value) hlo.Value {
		gate, slope := geluGate(c, x[1])
		return x[0].Mul(gate.Add(x[1].Mul(slope)))
	})

	rule("_softmax", func(c *Call) hlo.Value {
		x, dims := softmaxOperand(c)
		powers := belowMax(x, dims).Exp()
		return powers.Div(powers.Sum(dims...).Unsqueeze(dims...))
	})
	rule("_log_softmax", func(c *Call) hlo.Value {
		x, dims := softmaxOperand(c)
		x = belowMax(x, dims)
		return x.Sub(x.Exp().Sum(dims...).Log().Unsqueeze(dims...))
	})
	rule("_softmax_backward_data", func(c *Call) hlo.Value {
		grad, y, dims := softmaxGradient(c)
		return y.Mul(grad.Sub(grad.Mul(y).Sum(dims...).Unsqueeze(dims...)))
	})
	rule("_log_softmax_backward_data", func(c *Call) hlo.Value {
		grad, y, dims := softmaxGradient(c)
		return grad.Sub(y.Exp().Mul(grad.Sum(dims...).Unsqueeze(dims...)))
	})
}

// geluGate returns the normal distribution function at x, exact or approximate, and its derivative.
func geluGate(c *Call, x hlo.Value) (gate, slope hlo.Value) {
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

func softmaxOperand(c *Call) (x hlo.Value, dims []int) {
	c.Require(!c.Bool("half_to_float"), "half_to_float is for CUDA alone")
	x = c.RealOpMath("self")
	return x, c.Dims("dim", x.Rank())
}

func softmaxGradient(c *Call) (grad, output hlo.Value, dims []int) {
	grad, output = c.RealOpMath("grad_output"), c.RealOpMath("output")
	c.Require(grad.Type().Equal(output.Type()), "the gradient and the output differ in size")
	return grad, output, c.Dims("dim", grad.Rank())
}

// belowMax shifts x so that its exponential cannot overflow.
func belowMax(x hlo.Value, dims []int) hlo.Value { return x.Sub(x.Amax(dims...).Unsqueeze(dims...)) }
