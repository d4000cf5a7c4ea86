package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Unary("erf", aten.ToRealFloat, hlo.Value.Erf)
	aten.Unary("erfc", aten.ToRealFloat, hlo.Value.Erfc)
	aten.Unary("erfinv", aten.ToRealFloat, hlo.Value.Erfinv)
	aten.Unary("special_erfcx", toWideFloat, func(x hlo.Value) hlo.Value {
		tail := scaledErfc(x.Abs())
		return x.Lt(0).Select(x.Square().Exp().Mul(2).Sub(tail), tail)
	})
	aten.Unary("special_log_ndtr", toWideFloat, func(x hlo.Value) hlo.Value {
		t := x.Mul(1 / math.Sqrt2)
		return x.Lt(-1).Select(scaledErfc(t.Neg()).Mul(0.5).Log().Sub(t.Square()), t.Erfc().Mul(-0.5).Log1p())
	})
	aten.Unary("special_ndtri", toWideFloat, normalQuantile)
}

// scaledErfc is exp(x²)·erfc(x), for x that is not negative.
func scaledErfc(x hlo.Value) hlo.Value {
	const shift = 3
	shifted := x.Add(shift)
	return approximatedBeyond(shifted, shift, func(s float64) float64 { return s * hostScaledErfc(s-shift) }).Div(shifted)
}

func hostScaledErfc(x float64) float64 {
	if x < 2 {
		return math.Exp(x*x) * math.Erfc(x)
	}
	fraction := x
	for k := 100.0; k > 0; k-- {
		fraction = x + k/2/fraction
	}
	return 1 / (math.SqrtPi * fraction)
}

// normalQuantile leaves erfinv in the tails, where 2p-1 would lose the digits of p.
func normalQuantile(p hlo.Value) hlo.Value {
	// The depth of a tail is √(-log of its mass). That of the smallest float64 is below 28.
	const shallowest, deepest = 1.4, 28
	mass := p.Min(p.Const(1).Sub(p))
	depth := mass.Log().Neg().Sqrt()
	ratio := approximated(depth.Log(), math.Log(shallowest), math.Log(deepest), func(logDepth float64) float64 {
		// Newton's method on log(erfc(t)/2) = -depth².
		depth := math.Exp(logDepth)
		t := depth
		for range 10 {
			scaled := hostScaledErfc(t)
			t += (math.Log(scaled/2) + (depth-t)*(depth+t)) * scaled * math.SqrtPi / 2
		}
		return t / depth
	})
	centred := p.Mul(2).Sub(1)
	tail := mass.Eq(0).Select(math.Inf(1), ratio.Mul(depth)).Mul(centred.Sign())
	return depth.Lt(shallowest).Select(centred.Erfinv(), tail).Mul(math.Sqrt2)
}
