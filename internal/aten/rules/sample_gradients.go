package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The gradient of a sample x by a parameter is -∂F/f, where F is the distribution function and f the density. That is an integral of
// f(t)/f(x) times the parameter's score, over either tail. Each rule takes the lighter tail, in a variable u that spans all real numbers.
func init() {
	aten.Binary("_standard_gamma_grad", aten.OnFloats, func(alpha, x hlo.Value) hlo.Value {
		// Here u is log t.
		score, slope := x.Log().Sub(digamma(alpha)), alpha.Sub(x)
		integral := overTail(x.Gt(alpha.Add(pastTheMode)), slope, x, func(d hlo.Value) (_, _ hlo.Value) {
			return slope.Mul(d).Sub(x.Mul(d.Expm1().Sub(d))), score.Add(d)
		})
		return x.Eq(0).Select(0, integral.Mul(x))
	})

	aten.Pointwise("_dirichlet_grad", 3, aten.OnFloats, func(_ *aten.Call, in []hlo.Value) hlo.Value {
		// Here u is the logit of t. PyTorch wants the gradient divided by 1 - x.
		x, alpha, total := in[0], in[1], in[2]
		rest, slope := x.Neg().Add(1), alpha.Sub(total.Mul(x))
		score := x.Log().Sub(digamma(alpha)).Add(digamma(total))
		integral := overTail(x.Gt(alpha.Add(pastTheMode).Div(total.Add(2*pastTheMode))), slope, total.Mul(x).Mul(rest), func(d hlo.Value) (_, _ hlo.Value) {
			// These are the logarithms of t/x and of (1-t)/(1-x), which differ by d.
			moved := d.Abs().Neg().Expm1()
			near := d.Gt(0).Select(rest, x).Mul(moved).Log1p().Neg()
			ofX, ofRest := near.Add(d.Min(0)), near.Sub(d.Max(0))
			return alpha.Mul(ofX).Add(total.Sub(alpha).Mul(ofRest)), score.Add(ofX)
		})
		return x.Eq(0).Select(0, integral.Mul(x))
	})
}

// With a tiny parameter, the upper tail of a tiny sample is a long plateau, and the lower tail of a larger one cancels.
const pastTheMode = 0.03

// These give four digits or more for parameters from 0.03 to 3,000, which is what has been tested.
const tailNodes, tailSpacing, firstTailNode = 72, 0.1, -3.4

// overTail integrates weight·exp(logDensity) from a distance of zero to plus or minus infinity, by the exp-sinh rule. The slope and the
// curvature of the log density at zero say how far the tail reaches.
func overTail(isUpper, slope, curvature hlo.Value, at func(distance hlo.Value) (logDensity, weight hlo.Value)) hlo.Value {
	reach := reciprocal(slope.Abs().Add(curvature.Sqrt()))
	reach = isUpper.Select(reach, reach.Neg())
	zero := reach.Builder().Int(hlo.Int32, 0)
	return hlo.For(zero, zero.Const(tailNodes), []hlo.Value{reach.Full(0)}, func(node hlo.Value, sum []hlo.Value) []hlo.Value {
		grown := node.Convert(reach.DType()).Mul(tailSpacing).Add(firstTailNode).Exp()
		distance := reach.Mul(grown.Sub(reciprocal(grown)).Mul(math.Pi / 4).Exp())
		logDensity, weight := at(distance)
		width := distance.Mul(grown.Add(reciprocal(grown)).Mul(tailSpacing * math.Pi / 4))
		// Far out, the density is zero, and its logarithm may be the difference of two infinities.
		return []hlo.Value{sum[0].Add(logDensity.Gt(-80).Or(reach.IsNaN()).Select(logDensity.Exp().Mul(weight).Mul(width), 0))}
	})[0]
}
