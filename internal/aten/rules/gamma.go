package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// evenBernoulli holds B₂, B₄ and so on.
var evenBernoulli = []float64{1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6, -3617.0 / 510}

// asymptoticFrom is where series in evenBernoulli reach double precision.
const asymptoticFrom = 10

func init() {
	aten.Unary("lgamma", aten.ToRealFloat, hlo.Value.Lgamma)
	aten.Unary("digamma", aten.ToRealFloat, digamma)
	aten.Register("polygamma", func(c *aten.Call) hlo.Value {
		x, n := c.Promote(aten.ToRealFloat, c.Position("self"))[0], c.Int("n")
		c.Require(n >= 0, "n must not be negative")
		switch n {
		case 0:
			return digamma(x)
		case 1:
			return trigamma(x)
		}
		return hurwitzZeta(x.Const(n+1), x).Mul(math.Gamma(float64(n+1)) * float64(n%2*2-1))
	})
	aten.Register("mvlgamma", func(c *aten.Call) hlo.Value {
		x, p := c.Promote(aten.ToRealFloat, 0)[0], c.Int("p")
		c.Require(p >= 1 && c.View("self").DType != hlo.Bool, "it needs numbers, and p of at least 1")
		c.Order(0, x.AllDims())
		// PyTorch composes this from other ops, each of which rounds.
		halves := c.Iota(hlo.Int32, []int{p}, 0).Convert(x.DType()).Mul(0.5)
		terms := c.Rounded(c.Rounded(x.Unsqueeze(x.Rank()).Sub(halves)).Lgamma())
		return c.Rounded(terms.Sum(x.Rank())).Add(c.Rounded(x.Const(float64(p*(p-1)) * math.Log(math.Pi) / 4)))
	})
	aten.Binary("special_zeta", toWideFloat, hurwitzZeta)
	aten.Binary("igamma", aten.OnFloats, func(a, x hlo.Value) hlo.Value {
		lower, _ := incompleteGamma(a, x)
		return lower
	})
	aten.Binary("igammac", aten.OnFloats, func(a, x hlo.Value) hlo.Value {
		_, upper := incompleteGamma(a, x)
		return upper
	})
}

func digamma(x hlo.Value) hlo.Value {
	pole := signBit(x).Select(x.Const(math.Inf(1)), math.Inf(-1))
	return x.Eq(0).Select(pole, x.Eq(math.Inf(1)).Select(x, x.Digamma()))
}

func trigamma(x hlo.Value) hlo.Value {
	reflected := x.Lt(0.5)
	y, sum := reflected.Select(x.Const(1).Sub(x), x), x.Const(0)
	for k := range asymptoticFrom {
		sum = sum.Add(reciprocal(y.Add(k).Square()))
	}
	r := reciprocal(y.Add(asymptoticFrom))
	sum = sum.Add(horner(r.Square(), evenBernoulli...).Mul(r).Add(0.5).Mul(r).Add(1).Mul(r))
	return reflected.Select(x.Const(math.Pi*math.Pi).Div(x.Mul(math.Pi).Sin().Square()).Sub(sum), sum)
}

// hurwitzZeta sums (q+k)^-s until the Euler-Maclaurin formula can take the rest.
func hurwitzZeta(s, q hlo.Value) hlo.Value {
	pole := s.Eq(1).Or(s.Lt(1).Not().And(q.Le(0)).And(q.Eq(q.Floor())))
	undefined := s.Lt(1).Or(q.Le(0).And(s.Ne(s.Floor())))
	start := pole.Or(undefined).Select(asymptoticFrom, q)
	state := hlo.While(append(hlo.Broadcast(s, start, start.Full(0)), s.Const(0)),
		func(v []hlo.Value) hlo.Value {
			return v[3].Lt(asymptoticFrom).Or(anywhere(v[1].Add(v[3]).Lt(asymptoticFrom)))
		},
		func(v []hlo.Value) []hlo.Value {
			s, q, sum, k := v[0], v[1], v[2], v[3]
			return []hlo.Value{s, q, sum.Add(q.Add(k).Pow(s.Neg())), k.Add(1)}
		})
	edge := start.Add(state[3])
	rest, factor := edge.Div(s.Sub(1)).Add(0.5), s.Div(edge)
	for i, bernoulli := range evenBernoulli {
		rest = rest.Add(factor.Mul(bernoulli / math.Gamma(float64(2*i+3))))
		factor = factor.Mul(s.Add(2*i + 1)).Mul(s.Add(2*i + 2)).Div(edge.Square())
	}
	next := edge.Pow(s.Neg())
	sum := state[2].Add(next.Eq(0).Select(0, next.Mul(rest)))
	undefined = undefined.Or(sum.Eq(0).And(infinite(s).Or(infinite(q))))
	return pole.Select(math.Inf(1), undefined.Select(math.NaN(), sum))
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
	var stirling []float64
	for i, bernoulli := range evenBernoulli {
		stirling = append(stirling, bernoulli/float64((2*i+2)*(2*i+1)))
	}
	large := logGap(a, x).Mul(a).Add(a.Div(2 * math.Pi).Log().Mul(0.5)).Sub(horner(reciprocal(a.Square()), stirling...).Div(a))
	return a.Lt(asymptoticFrom).Select(x.Log().Mul(a).Sub(x).Sub(a.Lgamma()), large)
}

// incompleteGamma returns the shares of the gamma distribution of shape a below and above x.
func incompleteGamma(a, x hlo.Value) (lower, upper hlo.Value) {
	// The iterations take about √a steps.
	const hugeShape = 1e6
	ordinary := a.Gt(0).And(x.Gt(0)).And(a.IsFinite()).And(x.IsFinite())
	iterated, below := ordinary.And(a.Lt(hugeShape)), x.Lt(a.Max(1))
	weight := logGammaWeight(a, x).Exp()
	lower = lowerGammaSeries(a, x, iterated.And(below)).Mul(weight)
	upper = upperGammaFraction(a, x, iterated.And(below.Not())).Mul(weight)
	smaller := iterated.Select(below.Select(lower, upper), hugeGammaTail(a, x))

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
	return exponent.Neg().Sqrt().Erfc().Mul(0.5).Add(correction.Mul(side))
}
