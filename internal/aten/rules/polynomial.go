package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	for name, kind := range chebyshevKinds {
		polynomialOp("special_chebyshev_polynomial_"+name, func(x, n hlo.Value) hlo.Value { return kind.at(x, n, kind.climbs) })
		polynomialOp("special_shifted_chebyshev_polynomial_"+name, func(x, n hlo.Value) hlo.Value {
			return kind.at(x.Add(x).Sub(1), n, kind.climbsShifted)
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

// chebyshevKind is one of the four families of Chebyshev polynomials.
type chebyshevKind struct {
	// These give the polynomial of degree one.
	slope, offset int
	// At cos θ, the polynomial of degree n is wave((n+lead)·θ) / wave(lead·θ).
	wave func(hlo.Value) hlo.Value
	lead float64
	// PyTorch uses the recurrence up to these degrees.
	climbs, climbsShifted int
}

var chebyshevKinds = map[string]chebyshevKind{
	"t": {1, 0, hlo.Value.Cos, 0, 6, 6},
	"u": {2, 0, hlo.Value.Sin, 1, 8, 6},
	"v": {2, -1, hlo.Value.Cos, 0.5, 8, 6},
	"w": {2, 1, hlo.Value.Sin, 0.5, 8, 4},
}

// at uses the closed form for degrees above climbs from -1 to 1, where the recurrence would never overflow and stop.
func (kind chebyshevKind) at(x, n hlo.Value, climbs int) hlo.Value {
	first := x.Mul(kind.slope).Sub(-kind.offset)
	closed := n.Gt(climbs).And(x.Abs().Le(1))
	// The degree multiplies the angle's error, so even its last bit has to be right.
	degree, angle := n.Convert(x.DType()), x.Convert(hlo.Float64).Acos().Convert(x.DType())
	inside := kind.wave(degree.Add(kind.lead).Mul(angle)).Div(kind.wave(angle.Mul(kind.lead)))
	end := x.Sign()
	atEnd := end.Mul(kind.offset).Add(kind.slope - 1).Mul(degree).Add(1).Mul(n.And(1).Eq(1).Select(end, 1))
	isAtEnd := x.Abs().Eq(1)
	if kind.offset != 0 {
		// Beside the end at which the closed form is 0/0, PyTorch takes the value at that end.
		half := angle.Mul(0.5)
		isAtEnd = isAtEnd.Or(x.Mul(kind.offset).Gt(0).And(half.Sin().Max(half.Cos()).Eq(1)))
	}
	climbed := recurrence(x, closed.Select(0, n), first, func(x, _, last, before hlo.Value) hlo.Value { return x.Add(x).Mul(last).Sub(before) })
	return closed.Select(isAtEnd.Select(atEnd, inside), climbed)
}

// hermite has scale 2 for the physicists' polynomials, and 1 for the probabilists'.
func hermite(x, n hlo.Value, scale int) hlo.Value {
	// PyTorch gives NaN beyond these degrees.
	tooHigh := n.Gt(map[hlo.DType]int{hlo.Float32: 128, hlo.Float64: 512}[x.DType()])
	return tooHigh.Select(math.NaN(), recurrence(x, tooHigh.Select(0, n), x.Mul(scale), func(x, k, last, before hlo.Value) hlo.Value {
		return x.Mul(scale).Mul(last).Sub(k.Mul(scale).Mul(before))
	}))
}
