package rules

import (
	"math/bits"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// These distributions take their parameters as tensors, and need a search or a loop to draw.
func init() {
	aten.Register("multinomial", multinomial)
	aten.Register("poisson", func(c *aten.Call) hlo.Value {
		rate := c.RealOpMath("self")
		c.Fail(rate.Ge(0).Not(), fault.Runtime, "invalid Poisson rate, expected rate to be non-negative")
		return poissonDraws(c, rate)
	})
	aten.Register("binomial", func(c *aten.Call) hlo.Value {
		n := wideParameter(c, "count")
		p := wideParameter(c, "prob").BroadcastTo(n.Dims())
		rarer := binomialDraws(c, n.Max(0), p.Min(p.Const(1).Sub(p)).Max(0))
		return n.Le(0).Select(0, p.IsNaN().Select(p, p.Gt(0.5).Select(n.Sub(rarer), rarer)))
	})
	aten.Register("_standard_gamma", func(c *aten.Call) hlo.Value {
		shape := wideParameter(c, "self")
		return logGammaDraws(c, shape).Exp().Max(smallestNormal(shape.DType()))
	})
	aten.Register("_sample_dirichlet", func(c *aten.Call) hlo.Value {
		shape := wideParameter(c, "self")
		shares := softmaxOver(logGammaDraws(c, shape), []int{shape.Rank() - 1})
		return shares.Max(smallestNormal(shape.DType())).Min(1 - roundoff(shape.DType()))
	})
}

func wideParameter(c *aten.Call, name string) hlo.Value {
	c.Require(toWideFloat.Accepts(c.View(name).DType), "%s must be float32 or float64", name)
	return c.RealOpMath(name)
}

func multinomial(c *aten.Call) hlo.Value {
	self, count := c.RealOpMath("self"), c.Int("num_samples")
	c.Require(self.Rank() == 1 || self.Rank() == 2, "it needs one or two dimensions")
	categories := self.Dim(self.Rank() - 1)
	c.Require(count > 0 && (c.Bool("replacement") || count <= categories), "it cannot draw %d samples", count)
	c.Require(categories > 0 && categories <= 1<<24, "it cannot draw from %d categories", categories)
	weights := self
	if self.Rank() == 1 {
		weights = self.Unsqueeze(0)
	}
	c.Fail(weights.Ge(0).And(weights.IsFinite()).Not(), fault.Runtime, "probability tensor contains either `inf`, `nan` or element < 0")
	c.Fail(weights.Amax(1).Eq(0), fault.Runtime, "invalid multinomial distribution (sum of probabilities <= 0)")

	// Categories finish a race of exponential clocks in the order of draws without replacement.
	speeds := func() hlo.Value { return weights.Div(unitExponential(c.RandomKey(), weights.DType(), weights.Dims())) }
	var drawn hlo.Value
	switch {
	case count == 1:
		race := speeds()
		drawn = race.Eq(race.Amax(1).Unsqueeze(1)).Select(race.Iota(1), 0).Amax(1).Unsqueeze(1)
	case c.Bool("replacement"):
		drawn = searchWeights(weights, unitInterval(c.RandomKey(), weights.DType(), []int{weights.Dim(0), count}))
	default:
		_, order := sorted(speeds(), 1, true)
		drawn = order.Narrow(1, 0, count)
	}
	if self.Rank() == 1 {
		drawn = drawn.Squeeze(0)
	}
	return drawn.Convert(hlo.Int64)
}

// searchWeights finds by bisection where each row's running sum passes each of its fractions of the total.
func searchWeights(weights, fractions hlo.Value) hlo.Value {
	// A parallel sum rounds unevenly, so it could fall, or rise at a weight of zero.
	sums := running(weights.Gt(0).Select(weights.CumSum(1), 0), 1, 0, hlo.Value.Max)
	targets, rows := fractions.Mul(sums.Amax(1).Unsqueeze(1)), fractions.Iota(0)
	last := weights.Size(1).Convert(hlo.Int32).Sub(1)
	return hlo.While([]hlo.Value{rows.Full(0), last.Const(1 << bits.Len(uint(weights.Dim(1))) / 2), sums, targets, last},
		func(s []hlo.Value) hlo.Value { return s[1].Gt(0) },
		func(s []hlo.Value) []hlo.Value {
			passed, stride, sums, targets, last := s[0], s[1], s[2], s[3], s[4]
			further := passed.Add(stride).Min(last)
			short := sums.Gather([]int{0, 1}, passed.Iota(0), further.Sub(1).Max(0)).Le(targets)
			return []hlo.Value{short.Select(further, passed), stride.ShiftRight(1), sums, targets, last}
		})[0]
}

// byRejection repeats a proposal until one is kept for every wanted element. The proposal gets a new
// key and the parameters, which have one type. A comparison with NaN must not reject it.
func byRejection(key, wanted hlo.Value, parameters []hlo.Value, propose func(key hlo.Value, p []hlo.Value) (x, rejected hlo.Value)) hlo.Value {
	// Each round keeps most proposals, so only parameters that make no sense reach this limit.
	const rounds = 100
	return hlo.While(append([]hlo.Value{parameters[0], wanted, key.Const(0), key}, parameters...),
		func(s []hlo.Value) hlo.Value { return anywhere(s[1]).And(s[2].Lt(rounds)) },
		func(s []hlo.Value) []hlo.Value {
			drawn, pending, round, key := s[0], s[1], s[2], s[3]
			x, rejected := propose(subkey(key, round), s[4:])
			return slices.Concat([]hlo.Value{pending.Select(x, drawn), pending.And(rejected), round.Add(1)}, s[3:])
		})[0]
}

// logGammaDraws is Marsaglia and Tsang's method (2000). Logarithms keep the draws for tiny shapes apart.
func logGammaDraws(c *aten.Call, shape hlo.Value) hlo.Value {
	small := shape.Lt(1)
	d := small.Select(shape.Add(1), shape).Sub(1.0 / 3)
	drawn := byRejection(c.RandomKey(), shape.IsFinite(), []hlo.Value{d}, func(key hlo.Value, p []hlo.Value) (x, rejected hlo.Value) {
		d := p[0]
		z := standardNormal(key, d.DType(), d.Dims())
		root := z.Mul(d.Mul(9).Rsqrt()).Add(1)
		x = root.Square().Mul(root).Mul(d)
		surprise := unitExponential(subkey(key, key.Const(0)), d.DType(), d.Dims())
		return x, root.Le(0).Or(z.Square().Mul(0.5).Add(logGap(d, x).Mul(d)).Lt(surprise.Neg()))
	})
	return drawn.Log().Sub(small.Select(unitExponential(c.RandomKey(), d.DType(), d.Dims()).Div(shape), 0))
}

// Counts with a mean below this are drawn by inversion, and others by Hörmann's transformed rejection (1993).
const fewEvents = 10

// byInversion draws counts for which P(0) is none, and P(k+1)/P(k) is (rate - k·fall)/(k+1).
func byInversion(key, none, rate, fall hlo.Value) hlo.Value {
	// Rounding may leave a draw above the sum of all the masses.
	unspent := func(s []hlo.Value) hlo.Value { return s[1].Ge(s[2]).And(s[2].Gt(roundoff(rate.DType()) / 16)) }
	return hlo.While([]hlo.Value{rate.Full(0), unitInterval(key, rate.DType(), rate.Dims()), none, rate, fall},
		func(s []hlo.Value) hlo.Value { return anywhere(unspent(s)) },
		func(s []hlo.Value) []hlo.Value {
			k, left, mass, rate, fall := s[0], s[1], s[2], s[3], s[4]
			next := mass.Mul(rate.Sub(k.Mul(fall))).Div(k.Add(1))
			return []hlo.Value{unspent(s).Select(k.Add(1), k), left.Sub(mass), unspent(s).Select(next, 0), rate, fall}
		})[0]
}

// underHat draws a count near centre, and the logarithm of a height below scale times the hat's at that count.
func underHat(key, a, b, centre, scale hlo.Value) (k, logHeight hlo.Value) {
	u, v := unitPair(key, a.DType(), a.Dims())
	u = u.Sub(0.5)
	margin := u.Const(0.5).Sub(u.Abs())
	k = a.Mul(2).Div(margin).Add(b).Mul(u).Add(centre).Floor()
	return k, v.Const(1).Sub(v).Mul(scale).Div(a.Div(margin.Square()).Add(b)).Log()
}

func logPoissonMass(k, rate hlo.Value) hlo.Value {
	return logGammaWeight(k.Add(1), rate).Sub(rate.Log())
}

func poissonDraws(c *aten.Call, rate hlo.Value) hlo.Value {
	few := rate.Lt(fewEvents)
	counted := byInversion(c.RandomKey(), few.Select(rate.Neg().Exp(), 0), rate, rate.Const(0))
	wanted := few.Not().And(rate.IsFinite())
	return few.Select(counted, byRejection(c.RandomKey(), wanted, []hlo.Value{rate}, func(key hlo.Value, p []hlo.Value) (k, rejected hlo.Value) {
		rate := p[0]
		b := rate.Sqrt().Mul(2.53).Add(0.931)
		k, logHeight := underHat(key, b.Mul(0.02483).Sub(0.059), b, rate.Add(0.43), b.Const(1.1328).Div(b.Sub(3.4)).Add(1.1239))
		return k, k.Lt(0).Or(logHeight.Gt(logPoissonMass(k, rate)))
	}))
}

// binomialDraws needs p to be at most one half.
func binomialDraws(c *aten.Call, n, p hlo.Value) hlo.Value {
	few, odds := n.Mul(p).Lt(fewEvents), p.Div(p.Const(1).Sub(p))
	counted := byInversion(c.RandomKey(), few.Select(p.Neg().Log1p().Mul(n).Exp(), 0), n.Mul(odds), odds).Min(n.Floor())
	return few.Select(counted, byRejection(c.RandomKey(), few.Not(), []hlo.Value{n, p}, func(key hlo.Value, s []hlo.Value) (k, rejected hlo.Value) {
		n, p := s[0], s[1]
		mean := n.Mul(p)
		spread := mean.Mul(p.Const(1).Sub(p)).Sqrt()
		b := spread.Mul(2.53).Add(1.15)
		k, logHeight := underHat(key, b.Mul(0.0248).Add(p.Mul(0.01)).Sub(0.0873), b, mean.Add(0.5), b.Const(5.1).Div(b).Add(2.83).Mul(spread))
		// A binomial count is one of two Poisson counts, given their sum.
		logMass := func(k hlo.Value) hlo.Value { return logPoissonMass(k, mean).Add(logPoissonMass(n.Sub(k), n.Sub(mean))) }
		return k, k.Lt(0).Or(k.Gt(n)).Or(logHeight.Gt(logMass(k).Sub(logMass(mean.Add(p).Floor()))))
	}))
}
