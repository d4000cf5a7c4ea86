package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Unary("erf", aten.ToRealFloat, hlo.Value.Erf)
	aten.Unary("erfc", aten.ToRealFloat, erfc)
	aten.Unary("erfinv", aten.ToRealFloat, func(x hlo.Value) hlo.Value { return inverseErf(x, x.Const(1).Sub(x.Abs()).Mul(0.5)) })
	aten.Unary("special_erfcx", toWideFloat, func(x hlo.Value) hlo.Value {
		tail := scaledErfc(x.Abs())
		return x.Lt(0).Select(x.Square().Exp().Mul(2).Sub(tail), tail)
	})
	aten.Unary("special_log_ndtr", toWideFloat, func(x hlo.Value) hlo.Value {
		t := x.Mul(1 / math.Sqrt2)
		return x.Lt(-1).Select(scaledErfc(t.Neg()).Mul(0.5).Log().Sub(t.Square()), erfc(t).Mul(-0.5).Log1p())
	})
	aten.Unary("special_ndtri", toWideFloat, func(p hlo.Value) hlo.Value {
		return inverseErf(p.Mul(2).Sub(1), p.Min(p.Const(1).Sub(p))).Mul(math.Sqrt2)
	})
}

// erfc keeps all the bits of x², since the exponential magnifies their rounding, as it does in XLA's own.
func erfc(x hlo.Value) hlo.Value {
	// Even in double precision, the tail is zero from here on.
	const vanished = 28
	size := x.Abs().Min(vanished)
	square, lost := size.ExactSquare()
	scaled := scaledErfc(size)
	tail := scaled.Sub(scaled.Mul(lost)).Mul(square.Neg().Exp())
	return size.Lt(0.5).Select(x.Const(1).Sub(x.Erf()), x.Lt(0).Select(x.Const(2).Sub(tail), tail))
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

// inverseErf is erfinv(x). Towards ±1 it goes by the mass of the tail, (1 - |x|)/2, whose digits x may have lost.
func inverseErf(x, mass hlo.Value) hlo.Value {
	// The depth of a tail is √(-log of its mass). That of the smallest float64 is below 28.
	const shallowest, deepest = 1.4, 28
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
	tail := mass.Eq(0).Select(math.Inf(1), ratio.Mul(depth)).Mul(x.Sign())
	return depth.Lt(shallowest).Select(x.Erfinv(), tail)
}
