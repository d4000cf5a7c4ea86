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
	aten.Unary("lgamma", aten.ToRealFloat, logGamma)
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
		terms := c.Rounded(logGamma(c.Rounded(x.Unsqueeze(x.Rank()).Sub(halves))))
		return c.Rounded(terms.Sum(x.Rank())).Add(c.Rounded(x.Const(float64(p*(p-1)) * math.Log(math.Pi) / 4)))
	})
	aten.Binary("special_zeta", toWideFloat, hurwitzZeta)
}

// The gamma functions are fitted from 1 to here, and go by Stirling's series and its fitted remainder beyond.
const stirlingFrom = 3

// stirlingRemainder is log Γ(x) less (x - ½)·log x - x + ½·log 2π, for x from stirlingFrom on.
func stirlingRemainder(x hlo.Value) hlo.Value {
	return approximatedBeyond(x, stirlingFrom, func(x float64) (sum float64) {
		// A step from x to x+1 takes off atanh(u)/u - 1, whose series does not cancel.
		for ; x < 2*asymptoticFrom; x++ {
			for k := 3.0; k < 25; k += 2 {
				sum += math.Pow(2*x+1, 1-k) / k
			}
		}
		for i, bernoulli := range evenBernoulli {
			k := float64(2*i + 1)
			sum += bernoulli / (k * (k + 1)) * math.Pow(x, -k)
		}
		return sum
	})
}

// logFactorial is log Γ(1+x) for x from 0 to 2. Its zeros are factors, so it is accurate beside them.
func logFactorial(x hlo.Value) hlo.Value {
	return approximated(x, 0, stirlingFrom-1, func(x float64) float64 {
		y := 1 + x
		log, _ := math.Lgamma(y)
		return log / ((y - 1) * (y - 2))
	}).Mul(x).Mul(x.Sub(1))
}

// logGamma is log |Γ(x)|. XLA's own is several roundings off, and has no correct digit near 1 and 2.
func logGamma(x hlo.Value) hlo.Value {
	size := x.Abs()
	isSmall := size.Lt(1)
	stirling := size.Sub(0.5).Mul(size.Log().Sub(1)).Add(stirlingRemainder(size).Add((math.Log(2*math.Pi) - 1) / 2))
	// This is log Γ(|x|), or log Γ(1+|x|) where |x| is small.
	log := size.Lt(stirlingFrom).Select(logFactorial(isSmall.Select(size, size.Sub(1))), stirling)
	sine := size.Sub(size.Round()).Abs().Mul(math.Pi).Sin().Div(math.Pi)
	reflected := sine.Eq(0).Select(math.Inf(1), isSmall.Select(sine, sine.Mul(size)).Log().Add(log).Neg())
	return x.IsInf().Select(size, x.Lt(0).Select(reflected, isSmall.Select(log.Sub(size.Log()), log)).Add(0))
}

// digammaRemainder is log x - ψ(x), on the host.
func digammaRemainder(x float64) (sum float64) {
	for ; x < asymptoticFrom; x++ {
		sum += 1/x - math.Log1p(1/x)
	}
	for i, bernoulli := range evenBernoulli {
		k := float64(2*i + 2)
		sum += bernoulli / k * math.Pow(x, -k)
	}
	return sum + 0.5/x
}

func digamma(x hlo.Value) hlo.Value {
	// ψ(x) is ψ(1+x) - 1/x below 1, and ψ(1-x) - π·cot πx below 0.
	y := x.Lt(1).Select(x.Abs().Add(1), x)
	fraction := x.Sub(x.Round())
	cotangent := x.Const(0.5).Sub(fraction.Abs()).Mul(math.Pi).Sin().Div(fraction.Mul(math.Pi).Sin())
	poles := x.Lt(0).Select(fraction.Eq(0).Select(math.NaN(), cotangent.Mul(math.Pi)), x.Lt(1).Select(reciprocal(x), 0))
	near := approximated(y, 1, stirlingFrom, func(y float64) float64 { return math.Log(y) - digammaRemainder(y) })
	return y.Lt(stirlingFrom).Select(near, y.Log().Sub(approximatedBeyond(y, stirlingFrom, digammaRemainder))).Sub(poles)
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

// hurwitzZeta is the sum of (q+k)^-s over all k from 0. Like PyTorch, it works in double precision.
func hurwitzZeta(s, q hlo.Value) hlo.Value {
	// PyTorch's series overflows from this power on, and then makes NaN of a sum that has vanished.
	const overflowing = 2.5e13
	dtype := q.DType()
	s, q = s.Convert(hlo.Float64), q.Convert(hlo.Float64)
	pole := s.Eq(1).Or(s.Lt(1).Not().And(q.Le(0)).And(q.Eq(q.Floor())))
	undefined := s.Lt(1).Or(q.Le(0).And(s.Ne(s.Floor())))
	// The terms below zero, however many, are the difference of two sums of their mirror images.
	sum := positiveZeta(s, q.Lt(0).Select(q.Sub(q.Floor()), q))
	parity := s.Rem(2).Eq(1).Select(s.Const(-1), 1)
	nearer, farther := positiveZeta(s, q.Ceil().Sub(q)).Mul(parity), positiveZeta(s, q.Const(1).Sub(q)).Mul(parity)
	sum = q.Lt(0).Select(sum.Add(nearer).Sub(farther), sum)
	undefined = undefined.Or(sum.Eq(0).And(s.Gt(overflowing).Or(infinite(q))))
	return pole.Select(math.Inf(1), undefined.Select(math.NaN(), sum)).Convert(dtype)
}

// positiveZeta sums (q+k)^-s for a positive q, until the Euler-Maclaurin formula can take the rest.
func positiveZeta(s, q hlo.Value) hlo.Value {
	b := q.Builder()
	zeros := hlo.Broadcast(s, q)[0].Full(0)
	sum := hlo.For(b.Int(hlo.Int32, 0), b.Int(hlo.Int32, asymptoticFrom), []hlo.Value{zeros}, func(k hlo.Value, sum []hlo.Value) []hlo.Value {
		return []hlo.Value{sum[0].Add(q.Add(k.Convert(q.DType())).Pow(s.Neg()))}
	})[0]
	edge := q.Add(asymptoticFrom)
	rest, factor := edge.Div(s.Sub(1)).Add(0.5), s.Div(edge)
	for i, bernoulli := range evenBernoulli {
		rest = rest.Add(factor.Mul(bernoulli / math.Gamma(float64(2*i+3))))
		factor = factor.Mul(s.Add(2*i + 1)).Mul(s.Add(2*i + 2)).Div(edge.Square())
	}
	next := edge.Pow(s.Neg())
	return sum.Add(next.Eq(0).Select(0, next.Mul(rest)))
}
