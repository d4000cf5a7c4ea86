package aten

import (
	"math"

	"torchtpu-go/internal/hlo"
)

func init() {
	unaryOp("exp", toFloat, hlo.Value.Exp)
	unaryOp("expm1", toFloat, hlo.Value.Expm1)
	unaryOp("log", toFloat, hlo.Value.Log)
	unaryOp("log1p", toFloat, hlo.Value.Log1p)
	unaryOp("log2", toFloat, func(x hlo.Value) hlo.Value { return x.Log().Div(math.Ln2) })
	unaryOp("log10", toFloat, func(x hlo.Value) hlo.Value { return x.Log().Div(math.Ln10) })
	unaryOp("sqrt", toFloat, hlo.Value.Sqrt)
	unaryOp("rsqrt", toFloat, hlo.Value.Rsqrt)
	unaryOp("sin", toFloat, hlo.Value.Sin)
	unaryOp("cos", toFloat, hlo.Value.Cos)
	unaryOp("tan", toFloat, hlo.Value.Tan)
	unaryOp("tanh", toFloat, hlo.Value.Tanh)
	unaryOp("erf", toRealFloat, hlo.Value.Erf)
	unaryOp("erfc", toRealFloat, hlo.Value.Erfc)
	binaryOp("atan2", toRealFloat, hlo.Value.Atan2)

	unaryOp("floor", onReals, floatsOnly(hlo.Value.Floor))
	unaryOp("ceil", onReals, floatsOnly(hlo.Value.Ceil))
	unaryOp("trunc", onReals, truncate)
	pointwise("round", 1, onReals, func(c *Call, x []hlo.Value) hlo.Value {
		if !c.Has("decimals") {
			return floatsOnly(hlo.Value.Round)(x[0])
		}
		decimals := c.Int("decimals")
		if decimals < 0 {
			return x[0].Div(math.Pow10(-decimals)).Round().Mul(math.Pow10(-decimals))
		}
		return x[0].Mul(math.Pow10(decimals)).Round().Div(math.Pow10(decimals))
	})
	unaryOp("sign", onOrdered, sign)
	unaryOp("sgn", onAll, sign)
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
