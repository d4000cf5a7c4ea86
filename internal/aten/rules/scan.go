package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("cumsum", func(c *aten.Call) hlo.Value { return accumulation(c, 0, hlo.Value.Add) })
	aten.Register("cumprod", func(c *aten.Call) hlo.Value { return accumulation(c, 1, hlo.Value.Mul) })
	aten.Register("logcumsumexp _logcumsumexp", func(c *aten.Call) hlo.Value {
		x := c.OpMath("self")
		if x.DType().IsComplex() {
			aten.Decline("the branch of a complex logarithm depends on the order of the sum")
		}
		return runningLogSumExp(atLeast1D(x), c.Dim("dim", x.Rank())).Reshape(x.Dims()...)
	})
	aten.RegisterN("cummax", func(c *aten.Call) []hlo.Value {
		return runningExtreme(c, c.Lowest, c.Greatest, hlo.Value.Max)
	})
	aten.RegisterN("cummin", func(c *aten.Call) []hlo.Value {
		return runningExtreme(c, c.Greatest, c.Lowest, hlo.Value.Min)
	})
}

// running returns the combination of each element with all before it along dim.
func running(x hlo.Value, dim int, identity hlo.Operand, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	return x.Scan(dim, identity, combine)
}

// scan is Scan along the call's dim, which a scalar accepts too.
func scan(c *aten.Call, x hlo.Value, identity hlo.Operand, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	return atLeast1D(x).Scan(c.Dim("dim", x.Rank()), identity, combine).Reshape(x.Dims()...)
}

// accumulation is a running sum or product. PyTorch keeps that of float32 in float64, so each result is rounded once.
func accumulation(c *aten.Call, identity hlo.Operand, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	x := accumulated(c)
	if c.NarrowDType.Real() != hlo.Float32 {
		return scan(c, x, identity, combine)
	}
	return scan(c, x.Convert(x.DType().Double()), identity, combine).Convert(x.DType())
}

// runningLogSumExp keeps each sum as a multiple of the exponential of its greatest term, so that a
// large result is rounded only once. That term and the multiple travel as the parts of a complex number.
func runningLogSumExp(x hlo.Value, dim int) hlo.Value {
	sums := x.Complex(1).Scan(dim, math.Inf(-1), func(left hlo.Value, other hlo.Operand) hlo.Value {
		right := left.Const(other)
		peak := left.Real().Max(right.Real())
		// Equal infinities have no difference.
		rescaled := func(sum hlo.Value) hlo.Value {
			return sum.Imag().Mul(sum.Real().Eq(peak).Select(0, sum.Real().Sub(peak)).Exp())
		}
		return peak.Complex(rescaled(left).Add(rescaled(right)))
	})
	return sums.Real().Add(sums.Imag().Log())
}

// runningExtreme returns the extreme so far, and the last place at which it occurs.
func runningExtreme(c *aten.Call, loser, winner func(hlo.DType) hlo.Value, combine func(hlo.Value, hlo.Operand) hlo.Value) []hlo.Value {
	x := c.Tensor("self")
	c.Require(aten.NotComplex(x.DType()), "it needs real numbers")
	best := extreme(x, winner, func(x hlo.Value) hlo.Value { return scan(c, x, loser(x.DType()), combine) })
	position := atLeast1D(x).Iota(c.Dim("dim", x.Rank())).Reshape(x.Dims()...)
	return []hlo.Value{best, scan(c, isEqual(x, best).Or(x.IsNaN()).Select(position, 0), 0, hlo.Value.Max).Convert(hlo.Int64)}
}
