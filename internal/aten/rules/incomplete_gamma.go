package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Binary("igamma", aten.OnFloats, func(a, x hlo.Value) hlo.Value {
		lower, _ := incompleteGamma(a, x)
		return lower
	})
	aten.Binary("igammac", aten.OnFloats, func(a, x hlo.Value) hlo.Value {
		_, upper := incompleteGamma(a, x)
		return upper
	})
}

// logGap is log(x/a) - (x-a)/a, without the cancellation where x is near a.
func logGap(a, x hlo.Value) hlo.Value {
	d, u := x.Sub(a).Div(a), x.Sub(a).Div(x.Add(a))
	var atanhSeries []float64
	for k := 3.0; k < 20; k += 2 {
		atanhSeries = append(atanhSeries, 2/k)
	}
	return d.Abs().Lt(0.25).Select(horner(u.Square(), atanhSeries...).Mul(u.Square()).Sub(d).Mul(u), x.Div(a).Log().Sub(d))
}

// logGammaWeight is log(xᵃ·exp(-x)/Γ(a)). For large a its terms cancel, so Stirling's series takes over.
func logGammaWeight(a, x hlo.Value) hlo.Value {
	large := logGap(a, x).Mul(a).Add(a.Div(2 * math.Pi).Log().Mul(0.5)).Sub(stirlingRemainder(a))
	return a.Lt(asymptoticFrom).Select(x.Log().Mul(a).Sub(x).Sub(logGamma(a)), large)
}

// smallUpperGamma is the share above x, for a and x below 1. There the share below may be too near 1 to subtract.
func smallUpperGamma(a, x hlo.Value) hlo.Value {
	term, sum := x.Const(1), x.Const(0)
	for k, bound := 1, 1.0; bound > roundoff(a.DType()); k, bound = k+1, bound/float64(k) {
		term = term.Mul(x).Div(-k)
		sum = sum.Add(term.Div(a.Add(k)))
	}
	log := x.Log().Mul(a).Sub(logFactorial(a))
	return log.Expm1().Add(log.Exp().Mul(a).Mul(sum)).Neg()
}

// incompleteGamma returns the shares of the gamma distribution of shape a below and above x.
func incompleteGamma(a, x hlo.Value) (lower, upper hlo.Value) {
	// The iterations take about √a steps.
	const hugeShape = 1e6
	least := smallestNormal(a.DType())
	ordinary := a.Ge(least).And(x.Ge(least)).And(a.IsFinite()).And(x.IsFinite())
	iterated, below := ordinary.And(a.Lt(hugeShape)), x.Lt(a.Max(1))
	weight := logGammaWeight(a, x).Exp()
	lower = lowerGammaSeries(a, x, iterated.And(below)).Mul(weight)
	upper = upperGammaFraction(a, x, iterated.And(below.Not())).Mul(weight)
	smaller := iterated.Select(below.Select(lower, upper), hugeGammaTail(a, x))

	isLopsided := ordinary.And(a.Lt(1)).And(below).And(x.Log().Mul(a).Gt(-math.Ln2))
	smaller, below = isLopsided.Select(smallUpperGamma(a, x), smaller), below.And(isLopsided.Not())

	// At these edges PyTorch ignores a NaN in the other argument.
	allAbove, allBelow := x.Eq(0).Or(infinite(a)), infinite(x).Or(a.Eq(0).And(x.Gt(0)))
	undefined := a.Lt(0).Or(x.Lt(0)).Or(a.Eq(x)).Or(allAbove.Or(allBelow).Not())
	smaller = ordinary.Select(smaller, undefined.Select(x.Const(math.NaN()), 0))
	below = ordinary.Select(below, allAbove)
	larger := smaller.Const(1).Sub(smaller)
	return below.Select(smaller, larger), below.Select(larger, smaller)
}

// lowerGammaSeries sums xᵏ / (a(a+1)…(a+k)) where wanted.
func lowerGammaSeries(a, x, wanted hlo.Value) hlo.Value {
	first := wanted.Select(reciprocal(a), 0)
	return hlo.While([]hlo.Value{first, first, a, x, a.Const(1)},
		func(s []hlo.Value) hlo.Value { return anywhere(s[1].Gt(s[0].Mul(roundoff(a.DType())))) },
		func(s []hlo.Value) []hlo.Value {
			sum, term, a, x, k := s[0], s[1], s[2], s[3], s[4]
			term = term.Mul(x).Div(a.Add(k))
			return []hlo.Value{sum.Add(term), term, a, x, k.Add(1)}
		})[0]
}

// upperGammaFraction evaluates Legendre's continued fraction where wanted, by Steed's method.
func upperGammaFraction(a, x, wanted hlo.Value) hlo.Value {
	first := wanted.Select(reciprocal(x.Sub(a).Add(1)), 0)
	return hlo.While([]hlo.Value{first, first, first, a, x, a.Const(1)},
		func(s []hlo.Value) hlo.Value { return anywhere(s[1].Abs().Gt(s[0].Abs().Mul(roundoff(a.DType()) / 4))) },
		func(s []hlo.Value) []hlo.Value {
			sum, change, ratio, a, x, k := s[0], s[1], s[2], s[3], s[4], s[5]
			carried := a.Sub(k).Mul(k).Mul(ratio)
			ratio = reciprocal(x.Sub(a).Add(k.Mul(2).Add(1)).Add(carried))
			change = change.Mul(carried).Mul(ratio).Neg()
			return []hlo.Value{sum.Add(change), change, ratio, a, x, k.Add(1)}
		})[0]
}

// hugeGammaTail is the share beyond x on the side away from a, by the first term of Temme's expansion.
func hugeGammaTail(a, x hlo.Value) hlo.Value {
	exponent, side := logGap(a, x).Mul(a), x.Lt(a).Select(x.Const(-1), 1)
	eta := logGap(a, x).Mul(-2).Sqrt().Mul(side)
	// Where eta is too large for this series, the exponential is zero.
	correction := horner(eta.Max(-1).Min(1), -1.0/3, 1.0/12, -2.0/135, 1.0/864).Mul(exponent.Exp()).Mul(a.Mul(2 * math.Pi).Rsqrt())
	return erfc(exponent.Neg().Sqrt()).Mul(0.5).Add(correction.Mul(side))
}
