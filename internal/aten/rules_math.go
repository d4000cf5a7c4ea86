package aten

import (
	"math"

	"torchtpu-go/internal/hlo"
)

func init() {
	unaryOp("exp", toFloat, hlo.Value.Exp)
	unaryOp("exp2", toFloat, exp2)
	unaryOp("expm1", toFloat, hlo.Value.Expm1)
	unaryOp("log", toFloat, hlo.Value.Log)
	unaryOp("log1p", toFloat, hlo.Value.Log1p)
	unaryOp("log2", toFloat, logarithm(2))
	unaryOp("log10", toFloat, logarithm(10))
	unaryOp("sqrt", toFloat, hlo.Value.Sqrt)
	unaryOp("rsqrt", toFloat, hlo.Value.Rsqrt)
	unaryOp("sin", toFloat, hlo.Value.Sin)
	unaryOp("cos", toFloat, hlo.Value.Cos)
	unaryOp("tan", toFloat, hlo.Value.Tan)
	unaryOp("asin", toFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Asin(), x) })
	unaryOp("acos", toFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Acos(), x.Conj()) })
	unaryOp("atan", toFloat, arctangent)
	binaryOp("atan2", toRealFloat, func(y, x hlo.Value) hlo.Value {
		// The C library tells a denormal from zero by its bits, and then divides zero by zero.
		flushed := func(x hlo.Value) hlo.Value { return x.Eq(0).Select(x.Mul(0), x) }
		return flushed(y).Atan2(flushed(x))
	})
	unaryOp("sinh", toFloat, hyperbolicSine)
	unaryOp("cosh", toFloat, hyperbolicCosine)
	unaryOp("tanh", toFloat, hlo.Value.Tanh)
	unaryOp("asinh", toFloat, func(x hlo.Value) hlo.Value {
		if !x.DType().IsComplex() {
			return x.Asinh()
		}
		return swapParts(onSideOf(swapParts(x).Asin(), swapParts(x)))
	})
	unaryOp("acosh", toFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Acosh(), x) })
	unaryOp("atanh", toFloat, func(x hlo.Value) hlo.Value { return onSideOf(x.Atanh(), x) })
	unaryOp("sinc", toFloat, func(x hlo.Value) hlo.Value { return sineOver(x.Mul(math.Pi)) })
	binaryOp("hypot", onFloats, hypotenuse)

	binaryOp("logaddexp", onInexact, func(x, y hlo.Value) hlo.Value { return logOfSum(x, y, 1) })
	binaryOp("logaddexp2", onFloats, func(x, y hlo.Value) hlo.Value { return logOfSum(x, y, math.Ln2) })
	binaryOp("xlogy", toRealFloat, timesLog(hlo.Value.Log))
	binaryOp("special_xlog1py", toRealFloat, timesLog(hlo.Value.Log1p))
	unaryOp("special_entr", toRealFloat, func(x hlo.Value) hlo.Value {
		return x.Lt(0).Select(math.Inf(-1), x.Eq(0).Select(0, x.Neg().Mul(x.Log())))
	})

	rule("complex", func(c *Call) hlo.Value { return fromParts(c, func(x, y hlo.Value) hlo.Value { return x.Complex(y) }) })
	rule("polar", func(c *Call) hlo.Value {
		return fromParts(c, func(radius, angle hlo.Value) hlo.Value {
			return radius.Mul(angle.Cos()).Complex(radius.Mul(angle.Sin()))
		})
	})
	unaryOp("conj_physical _conj_physical", exactAll, hlo.Value.Conj)
	unaryOp("angle", toFloat, func(x hlo.Value) hlo.Value {
		if x.DType().IsComplex() {
			return x.Imag().Atan2(x.Real())
		}
		return x.IsNaN().Select(x, signBit(x).Select(x.Const(math.Pi), 0))
	})

	unaryOp("floor", onReals, floatsOnly(hlo.Value.Floor))
	unaryOp("ceil", onReals, floatsOnly(hlo.Value.Ceil))
	unaryOp("trunc", onReals, truncate)
	unaryOp("frac", onFloats, func(x hlo.Value) hlo.Value { return x.Sub(truncate(x)) })
	pointwise("round", 1, onReals, func(c *Call, x []hlo.Value) hlo.Value {
		if !c.Has("decimals") {
			return floatsOnly(hlo.Value.Round)(x[0])
		}
		scale := math.Pow(10, math.Abs(float64(c.Int("decimals"))))
		if c.Int("decimals") < 0 {
			return x[0].Div(scale).Round().Mul(scale)
		}
		return x[0].Mul(scale).Round().Div(scale)
	})
	unaryOp("sign", onOrdered, sign)
	unaryOp("sgn", onAll, sign)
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
func fromParts(c *Call, join func(x, y hlo.Value) hlo.Value) hlo.Value {
	dtype := c.args.At(0).DType()
	c.Require(dtype == c.args.At(1).DType() && dtype.IsFloat() && dtype.Size() >= 4 && c.DType(dtype.Complex()) == dtype.Complex(),
		"its operands and result must all have single precision, or all double")
	x := c.Promote(onFloats, 0, 1)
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
