package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	// The four kinds differ only in their polynomial of degree one.
	for kind, first := range map[string]struct{ slope, offset int }{"t": {1, 0}, "u": {2, 0}, "v": {2, -1}, "w": {2, 1}} {
		polynomialOp("special_chebyshev_polynomial_"+kind, func(x, n hlo.Value) hlo.Value {
			return chebyshev(x, n, x.Mul(first.slope).Add(first.offset))
		})
		polynomialOp("special_shifted_chebyshev_polynomial_"+kind, func(x, n hlo.Value) hlo.Value {
			x = x.Add(x).Sub(1)
			return chebyshev(x, n, x.Mul(first.slope).Add(first.offset))
		})
	}
	polynomialOp("special_hermite_polynomial_h", func(x, n hlo.Value) hlo.Value { return hermite(x, n, 2) })
	polynomialOp("special_hermite_polynomial_he", func(x, n hlo.Value) hlo.Value { return hermite(x, n, 1) })
	polynomialOp("special_laguerre_polynomial_l", func(x, n hlo.Value) hlo.Value {
		return recurrence(x, x.Eq(0).Select(0, n), x.Const(1).Sub(x), func(x, k, last, before hlo.Value) hlo.Value {
			return k.Add(k).Add(x.Const(1).Sub(x)).Mul(last).Sub(k.Mul(before)).Div(k.Add(1))
		})
	})
	polynomialOp("special_legendre_polynomial_p", func(x, n hlo.Value) hlo.Value {
		return recurrence(x, x.Abs().Eq(1).Select(n.And(1), n), x, func(x, k, last, before hlo.Value) hlo.Value {
			return k.Add(k).Add(1).Mul(x).Mul(last).Sub(k.Mul(before)).Div(k.Add(1))
		})
	})
}

// polynomialOp registers a family of polynomials, whose Int64 degree n is not negative. Other degrees give zero.
func polynomialOp(name string, formula func(x, n hlo.Value) hlo.Value) {
	aten.Binary(name, toWideFloat, func(x, degree hlo.Value) hlo.Value {
		valid := degree.Gt(-1).And(degree.Lt(float64(math.MaxInt64)))
		pair := hlo.Broadcast(x, valid.Select(degree, 0).Convert(hlo.Int64))
		return valid.Select(formula(pair[0], pair[1]), 0)
	})
}

// recurrence climbs from 1 and first to degree n. next gives degree k+1 from degrees k and k-1.
func recurrence(x, n, first hlo.Value, next func(x, k, last, before hlo.Value) hlo.Value) hlo.Value {
	climbing := func(s []hlo.Value) hlo.Value { return s[4].Lt(s[3]).And(s[0].IsNaN().Not()) }
	reached := hlo.While([]hlo.Value{first, x.Full(1), x, n, n.Const(1)},
		func(s []hlo.Value) hlo.Value { return anywhere(climbing(s)) },
		func(s []hlo.Value) []hlo.Value {
			last, before, x, n, k := s[0], s[1], s[2], s[3], s[4]
			return []hlo.Value{climbing(s).Select(next(x, k.Convert(x.DType()), last, before), last), last, x, n, k.Add(1)}
		})[0]
	return n.Eq(0).Select(1, reached)
}

// chebyshev uses closed forms for high degrees from -1 to 1, where the recurrence would never overflow and stop.
func chebyshev(x, n, first hlo.Value) hlo.Value {
	closed := n.Gt(8).And(x.Abs().Le(1))
	degree, angle, excess := n.Convert(x.DType()), x.Acos(), first.Sub(x)
	inside := degree.Mul(angle).Cos().Add(excess.Mul(degree.Mul(angle).Sin()).Div(angle.Sin()))
	atEnd := excess.Mul(x).Mul(degree).Add(1).Mul(n.And(1).Eq(1).Select(x, 1))
	climbed := recurrence(x, closed.Select(0, n), first, func(x, _, last, before hlo.Value) hlo.Value { return x.Add(x).Mul(last).Sub(before) })
	return closed.Select(x.Abs().Eq(1).Select(atEnd, inside), climbed)
}

// hermite has scale 2 for the physicists' polynomials, and 1 for the probabilists'.
func hermite(x, n hlo.Value, scale int) hlo.Value {
	// PyTorch gives NaN beyond these degrees.
	tooHigh := n.Gt(map[hlo.DType]int{hlo.Float32: 128, hlo.Float64: 512}[x.DType()])
	return tooHigh.Select(math.NaN(), recurrence(x, tooHigh.Select(0, n), x.Mul(scale), func(x, k, last, before hlo.Value) hlo.Value {
		return x.Mul(last).Sub(k.Mul(before)).Mul(scale)
	}))
}
