package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Unary("exp", aten.ToFloat, hlo.Value.Exp)
	aten.Unary("exp2", aten.ToFloat, exp2)
	aten.Unary("expm1", aten.ToFloat, hlo.Value.Expm1)
	aten.Unary("log", aten.ToFloat, hlo.Value.Log)
	aten.Unary("log1p", aten.ToFloat, hlo.Value.Log1p)
	aten.Unary("log2", aten.ToFloat, logarithm(2))
	aten.Unary("log10", aten.ToFloat, logarithm(10))
	aten.Unary("sqrt", aten.ToFloat, hlo.Value.Sqrt)
	aten.Unary("rsqrt", aten.ToFloat, hlo.Value.Rsqrt)
	aten.Unary("sin", aten.ToFloat, hlo.Value.Sin)
	aten.Unary("cos", aten.ToFloat, hlo.Value.Cos)
	aten.Unary("tan", aten.ToFloat, hlo.Value.Tan)
	aten.Unary("asin", aten.ToFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Asin(), x) })
	aten.Unary("acos", aten.ToFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Acos(), x.Conj()) })
	aten.Unary("atan", aten.ToFloat, arctangent)
	aten.Binary("atan2", aten.ToRealFloat, func(y, x hlo.Value) hlo.Value {
		// The C library tells a denormal from zero by its bits, and then divides zero by zero.
		flushed := func(x hlo.Value) hlo.Value { return x.Eq(0).Select(x.Mul(0), x) }
		return flushed(y).Atan2(flushed(x))
	})
	aten.Unary("sinh", aten.ToFloat, hyperbolicSine)
	aten.Unary("cosh", aten.ToFloat, hyperbolicCosine)
	aten.Unary("tanh", aten.ToFloat, hlo.Value.Tanh)
	aten.Unary("asinh", aten.ToFloat, func(x hlo.Value) hlo.Value {
		if !x.DType().IsComplex() {
			return x.Asinh()
		}
		return swapParts(onSideOf(swapParts(x).Asin(), swapParts(x)))
	})
	aten.Unary("acosh", aten.ToFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Acosh(), x) })
	aten.Unary("atanh", aten.ToFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Atanh(), x) })
	aten.Unary("sinc", aten.ToFloat, func(x hlo.Value) hlo.Value { return sineOver(x.Mul(math.Pi)) })
	aten.Binary("hypot", aten.OnFloats, hypotenuse)

	aten.Binary("logaddexp", aten.OnInexact, func(x, y hlo.Value) hlo.Value { return logOfSum(x, y, 1) })
	aten.Binary("logaddexp2", aten.OnFloats, func(x, y hlo.Value) hlo.Value { return logOfSum(x, y, math.Ln2) })
	aten.Binary("xlogy", aten.ToRealFloat, timesLog(hlo.Value.Log))
	aten.Binary("special_xlog1py", aten.ToRealFloat, timesLog(hlo.Value.Log1p))
	aten.Unary("special_entr", aten.ToRealFloat, func(x hlo.Value) hlo.Value {
		return x.Lt(0).Select(math.Inf(-1), x.Eq(0).Select(0, x.Neg().Mul(x.Log())))
	})

	aten.Register("complex", func(c *aten.Call) hlo.Value {
		return fromParts(c, func(x, y hlo.Value) hlo.Value { return x.Complex(y) })
	})
	aten.Register("polar", func(c *aten.Call) hlo.Value {
		return fromParts(c, func(radius, angle hlo.Value) hlo.Value {
			return radius.Mul(angle.Cos()).Complex(radius.Mul(angle.Sin()))
		})
	})
	aten.Unary("conj_physical _conj_physical", aten.ExactAll, hlo.Value.Conj)
	aten.Unary("angle", aten.ToFloat, func(x hlo.Value) hlo.Value {
		if x.DType().IsComplex() {
			return x.Imag().Atan2(x.Real())
		}
		return x.IsNaN().Select(x, signBit(x).Select(x.Const(math.Pi), 0))
	})

	aten.Unary("floor", aten.OnReals, floatsOnly(hlo.Value.Floor))
	aten.Unary("ceil", aten.OnReals, floatsOnly(hlo.Value.Ceil))
	aten.Unary("trunc", aten.OnReals, truncate)
	aten.Unary("frac", aten.OnFloats, func(x hlo.Value) hlo.Value { return x.Sub(truncate(x)) })
	aten.Pointwise("round", 1, aten.OnReals, func(c *aten.Call, x []hlo.Value) hlo.Value {
		if !c.Has("decimals") {
			return floatsOnly(hlo.Value.Round)(x[0])
		}
		scale := math.Pow(10, math.Abs(float64(c.Int("decimals"))))
		if c.Int("decimals") < 0 {
			return x[0].Div(scale).Round().Mul(scale)
		}
		return x[0].Mul(scale).Round().Div(scale)
	})
	aten.Unary("sign", aten.OnOrdered, sign)
	aten.Unary("sgn", aten.OnAll, sign)
}

func exp2(x hlo.Value) hlo.Value {
	if x.DType().IsComplex() {
		return x.Mul(math.Ln2).Exp()
	}
	return x.Const(2).Pow(x)
}

// logarithm is exact at whole powers of the base, since programs take its floor.
func logarithm(base float64) func(hlo.Value) hlo.Value {
	return func(x hlo.Value) hlo.Value {
		y := x.Log()
		if x.DType().IsComplex() {
			return y.Real().Div(math.Log(base)).Complex(y.Imag().Div(math.Log(base)))
		}
		y = y.Div(math.Log(base))
		return x.Const(base).Pow(y.Round()).Eq(x).Select(y.Round(), y)
	}
}

func arctangent(x hlo.Value) hlo.Value {
	if !x.DType().IsComplex() {
		return x.Atan2(1)
	}
	return swapParts(onSideOf(swapParts(x).Atanh(), swapParts(x)))
}

// swapParts turns an odd circular function into its hyperbolic twin, when applied before and after it.
func swapParts(z hlo.Value) hlo.Value { return z.Imag().Complex(z.Real()) }

// onSideOf puts a complex y on the same side of the real axis as x. On a branch cut, XLA ignores the sign of zero.
func onSideOf(y, x hlo.Value) hlo.Value {
	if !y.DType().IsComplex() {
		return y
	}
	return y.Real().Complex(withSignOf(y.Imag(), x.Imag()))
}

func hyperbolicSine(x hlo.Value) hlo.Value {
	if !x.DType().IsComplex() {
		return x.Sinh()
	}
	return x.Real().Sinh().Mul(x.Imag().Cos()).Complex(x.Real().Cosh().Mul(x.Imag().Sin()))
}

func hyperbolicCosine(x hlo.Value) hlo.Value {
	if !x.DType().IsComplex() {
		return x.Cosh()
	}
	return x.Real().Cosh().Mul(x.Imag().Cos()).Complex(x.Real().Sinh().Mul(x.Imag().Sin()))
}

// sineOver is sin(x)/x.
func sineOver(x hlo.Value) hlo.Value { return x.Eq(0).Select(1, x.Sin().Div(x)) }

// hypotenuse squares only a ratio, which cannot overflow.
func hypotenuse(x, y hlo.Value) hlo.Value {
	long, short := x.Abs().Max(y.Abs()), x.Abs().Min(y.Abs())
	length := long.Eq(0).Select(0, short.Div(long).Square().Add(1).Sqrt().Mul(long))
	return infinite(x).Or(infinite(y)).Select(math.Inf(1), length)
}

// logOfSum adds two numbers that are given as logarithms, to the base whose natural logarithm is unit.
func logOfSum(x, y hlo.Value, unit float64) hlo.Value {
	rising := x.Real().Lt(y.Real())
	high, low := rising.Select(y, x), rising.Select(x, y)
	sum := low.Sub(high).Mul(unit).Exp().Log1p().Div(unit).Add(high)
	return infinite(x.Real()).And(x.Real().Eq(y.Real())).Select(x, sum)
}

// timesLog makes x·log(y) zero where x is, unless y is NaN.
func timesLog(log func(hlo.Value) hlo.Value) func(x, y hlo.Value) hlo.Value {
	return func(x, y hlo.Value) hlo.Value { return x.Eq(0).And(y.IsNaN().Not()).Select(0, x.Mul(log(y))) }
}

// fromParts builds complex numbers from two real tensors of one dtype.
func fromParts(c *aten.Call, join func(x, y hlo.Value) hlo.Value) hlo.Value {
	dtype := c.ArgAt(0).DType()
	c.Require(dtype == c.ArgAt(1).DType() && dtype.IsFloat() && dtype.Size() >= 4 && c.DType(dtype.Complex()) == dtype.Complex(),
		"its operands and result must all have single precision, or all double")
	x := c.Promote(aten.OnFloats, 0, 1)
	return join(x[0], x[1])
}

// floatsOnly makes a way of rounding leave integers as they are.
func floatsOnly(round func(hlo.Value) hlo.Value) func(hlo.Value) hlo.Value {
	return func(x hlo.Value) hlo.Value {
		if !x.DType().IsFloat() {
			return x
		}
		return round(x)
	}
}

// sign is zero at NaN, as in PyTorch.
func sign(x hlo.Value) hlo.Value {
	switch dtype := x.DType(); {
	case dtype == hlo.Bool:
		return x
	case dtype.IsComplex():
		return x.Sign()
	default:
		return x.Gt(0).Convert(dtype).Sub(x.Lt(0).Convert(dtype))
	}
}
