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
	aten.Unary("asin", aten.ToFloat, hlo.Value.Asin)
	aten.Unary("acos", aten.ToFloat, hlo.Value.Acos)
	aten.Unary("atan", aten.ToFloat, hlo.Value.Atan)
	aten.Binary("atan2", aten.ToRealFloat, hlo.Value.Atan2)
	aten.Unary("sinh", aten.ToFloat, hlo.Value.Sinh)
	aten.Unary("cosh", aten.ToFloat, hlo.Value.Cosh)
	aten.Unary("tanh", aten.ToFloat, hlo.Value.Tanh)
	aten.Unary("asinh", aten.ToFloat, hlo.Value.Asinh)
	aten.Unary("acosh", aten.ToFloat, hlo.Value.Acosh)
	aten.Unary("atanh", aten.ToFloat, hlo.Value.Atanh)
	aten.Unary("sinc", aten.ToFloat, func(x hlo.Value) hlo.Value { return sineOver(x.Mul(math.Pi)) })
	aten.Binary("hypot", aten.OnFloats, hlo.Value.Hypot)

	aten.Binary("logaddexp", aten.OnInexact, func(x, y hlo.Value) hlo.Value { return logOfSum(x, y, hlo.Value.Exp, 1) })
	aten.Binary("logaddexp2", aten.OnFloats, func(x, y hlo.Value) hlo.Value { return logOfSum(x, y, exp2, math.Ln2) })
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

// byParts changes a real x, or each part of a complex one. Unlike a complex product or quotient, it
// keeps an infinity in one part from making NaN of the other.
func byParts(x hlo.Value, change func(hlo.Value) hlo.Value) hlo.Value {
	if x.DType().IsComplex() {
		return change(x.Real()).Complex(change(x.Imag()))
	}
	return change(x)
}

func exp2(x hlo.Value) hlo.Value {
	if x.DType().IsComplex() {
		return byParts(x, func(part hlo.Value) hlo.Value { return part.Mul(math.Ln2) }).Exp()
	}
	return x.Const(2).Pow(x)
}

// logarithm is exact at whole powers of the base, since programs take its floor.
func logarithm(base float64) func(hlo.Value) hlo.Value {
	return func(x hlo.Value) hlo.Value {
		y := byParts(x.Log(), func(part hlo.Value) hlo.Value { return part.Div(math.Log(base)) })
		if x.DType().IsComplex() {
			return y
		}
		return x.Const(base).Pow(y.Round()).Eq(x).Select(y.Round(), y)
	}
}

// sineOver is sin(x)/x.
func sineOver(x hlo.Value) hlo.Value { return x.Eq(0).Select(1, x.Sin().Div(x)) }

// logOfSum adds two numbers that are given as logarithms. exp undoes those, and unit is the natural logarithm of their base.
func logOfSum(x, y hlo.Value, exp func(hlo.Value) hlo.Value, unit float64) hlo.Value {
	rising := x.Real().Lt(y.Real())
	high, low := rising.Select(y, x), rising.Select(x, y)
	sum := byParts(exp(low.Sub(high)).Log1p(), func(part hlo.Value) hlo.Value { return part.Div(unit) }).Add(high)
	bothInfinite := infinite(x.Real()).And(x.Real().Eq(y.Real()))
	if !x.DType().IsComplex() {
		return bothInfinite.Select(x, sum)
	}
	sum = bothInfinite.Select(x.Real().Lt(0).Select(low, exp(low).Add(exp(high)).Log()), sum)
	return x.IsNaN().Or(y.IsNaN()).Select(x.Real().Const(math.NaN()).Complex(math.NaN()), sum)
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
		return isGreater(x, 0).Convert(dtype).Sub(isLess(x, 0).Convert(dtype))
	}
}
