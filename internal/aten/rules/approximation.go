package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
)

// horner evaluates a polynomial whose coefficients start with the constant.
func horner(x hlo.Value, coefficients ...float64) hlo.Value {
	sum := x.Const(coefficients[len(coefficients)-1])
	for _, coefficient := range slices.Backward(coefficients[:len(coefficients)-1]) {
		sum = sum.Mul(x).Add(coefficient)
	}
	return sum
}

// approximated evaluates a smooth function for x from low to high, by as much of its Chebyshev series
// as x's dtype can tell. The series is found on the host, so f may be slow, and no table is needed.
func approximated(x hlo.Value, low, high float64, f func(float64) float64) hlo.Value {
	const nodes = 48
	var series [nodes]float64
	largest := 0.0
	// Whole turns are removed from each angle before it is rounded.
	cosine := func(multiple int) float64 { return math.Cos(math.Pi * float64(multiple%(4*nodes)) / (2 * nodes)) }
	for node := range nodes {
		y := f(low + (high-low)*(1+cosine(2*node+1))/2)
		largest = max(largest, math.Abs(y))
		for k := range series {
			series[k] += y * cosine(k*(2*node+1)) * 2 / nodes
		}
	}
	last := nodes - 1
	for last > 0 && math.Abs(series[last]) < largest*max(roundoff(x.DType())/8, 4*roundoff(hlo.Float64)) {
		last--
	}
	// Clenshaw's recurrence.
	t := x.Sub((low + high) / 2).Mul(2 / (high - low))
	twice, sum, before := t.Add(t), x.Const(0), x.Const(0)
	for k := last; k > 0; k-- {
		sum, before = twice.Mul(sum).Sub(before).Add(series[k]), sum
	}
	return t.Mul(sum).Sub(before).Add(series[0] / 2)
}

// approximatedBeyond is approximated for x from low to infinity, where f has a limit.
func approximatedBeyond(x hlo.Value, low float64, f func(float64) float64) hlo.Value {
	return approximated(reciprocal(x), 0, 1/low, func(t float64) float64 { return f(1 / t) })
}
