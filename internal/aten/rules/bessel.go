package rules

import (
	"fmt"
	"math"
	"math/cmplx"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// toWideFloat is for the special functions that PyTorch has only in single and double precision.
var toWideFloat = aten.Promotion{Accepts: func(d hlo.DType) bool { return d == hlo.Float32 || d == hlo.Float64 }, ToFloat: true}

func init() {
	for order, growing := range []string{"i0", "special_i1"} {
		named := func(prefix string) string { return fmt.Sprint("special_", prefix, order) }
		besselI := func(x hlo.Value) hlo.Value { return scaledBesselI(order, x).Mul(x.Abs().Exp()) }
		aten.Unary(growing, aten.ToRealFloat, besselI)
		aten.Unary(named("i")+"e", aten.ToRealFloat, func(x hlo.Value) hlo.Value { return scaledBesselI(order, x) })
		aten.Unary(named("modified_bessel_i"), toWideFloat, besselI)
		aten.Unary(named("modified_bessel_k"), toWideFloat, func(x hlo.Value) hlo.Value { return scaledBesselK(order, x).Mul(x.Neg().Exp()) })
		aten.Unary(named("scaled_modified_bessel_k"), toWideFloat, func(x hlo.Value) hlo.Value { return scaledBesselK(order, x) })
		aten.Unary(named("bessel_j"), toWideFloat, func(x hlo.Value) hlo.Value {
			j, _ := besselJY(order, x.Abs())
			return timesPower(j, x.Sign(), order)
		})
		aten.Unary(named("bessel_y"), toWideFloat, func(x hlo.Value) hlo.Value {
			_, y := besselJY(order, x)
			return y
		})
	}
	aten.Unary("special_spherical_bessel_j0", toWideFloat, func(x hlo.Value) hlo.Value { return infinite(x).Select(0, sineOver(x)) })
	aten.Unary("special_airy_ai", toWideFloat, airy)
}

// timesPower multiplies y by x to the power of order, which is 0 or 1.
func timesPower(y, x hlo.Value, order int) hlo.Value {
	if order == 0 {
		return y
	}
	return y.Mul(x)
}

// besselSeries sums q^k / (k! (k+order)!), plain and weighted by ψ(k+1) + ψ(k+order+1). With q = ±x²/4,
// these make up every Bessel function of order 0 or 1 near zero.
func besselSeries(order int, q float64) (plain, weighted float64) {
	const eulerGamma = 0.57721566490153286
	n := float64(order)
	term, weight := 1.0, n-2*eulerGamma
	for k := 1.0; k < 40; k++ {
		plain, weighted = plain+term, weighted+term*weight
		term, weight = term*q/(k*(k+n)), weight+1/k+1/(k+n)
	}
	return plain, weighted
}

// nearZero returns both of besselSeries, times (x/2)^order, for q = ±x²/4 between zero and limit.
func nearZero(order int, x hlo.Value, limit float64) (plain, weighted hlo.Value) {
	q := x.Square().Mul(math.Copysign(0.25, limit))
	// A fit's error is in proportion to its largest value, so a long range is fitted in two parts.
	fit := func(f func(float64) float64) hlo.Value {
		if math.Abs(limit) <= 1 {
			return approximated(q, 0, limit, f)
		}
		return q.Abs().Lt(math.Abs(limit)/8).Select(approximated(q, 0, limit/8, f), approximated(q, limit/8, limit, f))
	}
	plain = fit(func(q float64) float64 { sum, _ := besselSeries(order, q); return sum })
	weighted = fit(func(q float64) float64 { _, sum := besselSeries(order, q); return sum })
	return timesPower(plain, x.Mul(0.5), order), timesPower(weighted, x.Mul(0.5), order)
}

// hankelFactor is K(z) over its asymptote √(π/2z)·exp(-z). It integrates Hankel's formula by the
// trapezoid rule in log t, which converges geometrically.
func hankelFactor(order float64, z complex128) (sum complex128) {
	const step = 3.0 / 16
	for s := -80.0; s < 4.5; s += step {
		t := math.Exp(s)
		sum += complex(math.Exp(s*(order+0.5)-t), 0) * cmplx.Pow(1+complex(t/2, 0)/z, complex(order-0.5, 0))
	}
	return sum * complex(step/math.Gamma(order+0.5), 0)
}

// hankelWave returns the real and imaginary parts of exp(i·phase)·hankelFactor(-ix), for x beyond low.
func hankelWave(order float64, x hlo.Value, low float64, phase hlo.Value) (re, im hlo.Value) {
	p := approximatedBeyond(x, low, func(x float64) float64 { return real(hankelFactor(order, complex(0, -x))) })
	q := approximatedBeyond(x, low, func(x float64) float64 { return imag(hankelFactor(order, complex(0, -x))) })
	return p.Mul(phase.Cos()).Sub(q.Mul(phase.Sin())), p.Mul(phase.Sin()).Add(q.Mul(phase.Cos()))
}

// logOfHalf is log(x/2), even where x/2 would be flushed.
func logOfHalf(x hlo.Value) hlo.Value {
	return x.Lt(0.5).Select(x.Log().Sub(math.Ln2), x.Mul(0.5).Log())
}

func besselJY(order int, x hlo.Value) (j, y hlo.Value) {
	const far = 5
	n := float64(order)
	j, weighted := nearZero(order, x, -far*far/4.0)
	y = logOfHalf(x).Mul(j).Mul(2).Sub(weighted).Div(math.Pi)
	if order == 1 {
		y = x.Eq(0).Select(math.Inf(-1), y.Sub(x.Const(2/math.Pi).Div(x)))
	}
	// PyTorch rounds the phase to x's dtype. Far from zero that moves the wave, so it has to be done alike.
	re, im := hankelWave(n, x, far, x.Sub((2*n+1)*math.Pi/4))
	amplitude := x.Rsqrt().Mul(math.Sqrt(2 / math.Pi))
	return x.Le(far).Select(j, re.Mul(amplitude)), x.Le(far).Select(y, im.Mul(amplitude))
}

// scaledBesselI is exp(-|x|)·I(x).
func scaledBesselI(order int, x hlo.Value) hlo.Value {
	const far, panels = 8, 1024
	n, size := float64(order), x.Abs()
	near := approximated(size, 0, far, func(x float64) float64 {
		sum, _ := besselSeries(order, x*x/4)
		return sum * math.Exp(-x)
	})
	beyond := approximatedBeyond(size, far, func(x float64) (sum float64) {
		for panel := range panels {
			angle := math.Pi * (float64(panel) + 0.5) / panels
			sum += math.Exp(-2*x*math.Pow(math.Sin(angle/2), 2)) * math.Cos(n*angle)
		}
		return sum / panels * math.Sqrt(x)
	})
	y := size.Le(far).Select(timesPower(near, size.Mul(0.5), order), beyond.Mul(size.Rsqrt()))
	return timesPower(y, x.Lt(0).Select(x.Const(-1), 1), order)
}

// scaledBesselK is exp(x)·K(x).
func scaledBesselK(order int, x hlo.Value) hlo.Value {
	const far = 1
	i, weighted := nearZero(order, x, far*far/4.0)
	near := weighted.Mul(0.5).Sub(logOfHalf(x).Mul(i))
	if order == 1 {
		near = x.Eq(0).Select(math.Inf(1), reciprocal(x).Sub(near))
	}
	beyond := approximatedBeyond(x, far, func(x float64) float64 { return real(hankelFactor(float64(order), complex(x, 0))) })
	return x.Le(far).Select(near.Mul(x.Exp()), beyond.Mul(x.Mul(2/math.Pi).Rsqrt()))
}

// airy is a Bessel function of order 1/3 away from zero, where it oscillates on one side and decays on the other.
func airy(x hlo.Value) hlo.Value {
	const low, high, order = -4, 2, 1.0 / 3
	phaseAt := func(x float64) float64 { return math.Pow(math.Abs(x), 1.5) * 2 / 3 }
	near := approximated(x, low, high, func(x float64) (sum float64) {
		even, odd := math.Pow(3, -2.0/3)/math.Gamma(2.0/3), -x*math.Pow(3, -1.0/3)/math.Gamma(1.0/3)
		for k := 3.0; k < 90; k += 3 {
			sum, even, odd = sum+even+odd, even*x*x*x/(k*(k-1)), odd*x*x*x/(k*(k+1))
		}
		return sum
	})
	root := x.Abs().Sqrt()
	// The phase is rounded step by step as PyTorch rounds it, since its last bit moves the wave.
	phase := x.Abs().Mul(2).Mul(root).Div(3)
	_, wave := hankelWave(order, phase, phaseAt(low), phase.Add(math.Pi/4))
	decay := approximatedBeyond(phase, phaseAt(high), func(z float64) float64 { return real(hankelFactor(order, complex(z, 0))) / 2 })
	beyond := x.Lt(0).Select(wave, decay.Mul(phase.Neg().Exp())).Mul(root.Mul(math.Pi).Rsqrt())
	return infinite(x).Select(math.NaN(), x.Ge(low).And(x.Le(high)).Select(near, beyond))
}
