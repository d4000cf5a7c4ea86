package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("cumsum", func(c *aten.Call) hlo.Value { return scan(c, accumulated(c), 0, hlo.Value.Add) })
	aten.Register("cumprod", func(c *aten.Call) hlo.Value { return scan(c, accumulated(c), 1, hlo.Value.Mul) })
	aten.Register("logcumsumexp _logcumsumexp", func(c *aten.Call) hlo.Value {
		x := c.OpMath("self")
		if x.DType().IsComplex() {
			aten.Decline("the branch of a complex logarithm depends on the order of the sum")
		}
		return runningLogSumExp(atLeast1D(x), c.Dim("dim", x.Rank())).Reshape(x.Dims()...)
	})
	aten.RegisterN("cummax", func(c *aten.Call) []hlo.Value {
		return runningExtreme(c, c.Lowest(c.View("self").DType), hlo.Value.Max)
	})
	aten.RegisterN("cummin", func(c *aten.Call) []hlo.Value {
		return runningExtreme(c, c.Greatest(c.View("self").DType), hlo.Value.Min)
	})
}

// running returns the combination of each element with all before it along dim.
func running(x hlo.Value, dim int, identity hlo.Operand, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	return hlo.Scan([]hlo.Value{x}, []hlo.Value{x.Const(identity)}, dim, hlo.Binary(combine))[0]
}

// scan is running along the call's dim, which a scalar accepts too.
func scan(c *aten.Call, x hlo.Value, identity hlo.Operand, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	return running(atLeast1D(x), c.Dim("dim", x.Rank()), identity, combine).Reshape(x.Dims()...)
}

// runningLogSumExp keeps each sum as a multiple of the exponential of its greatest term, so that a
// large result is rounded only once.
func runningLogSumExp(x hlo.Value, dim int) hlo.Value {
	identities := []hlo.Value{x.Builder().Lowest(x.DType()), x.Const(0)}
	sums := hlo.Scan([]hlo.Value{x, x.Full(1)}, identities, dim, func(left, right []hlo.Value) []hlo.Value {
		peak := left[0].Max(right[0])
		// Equal infinities have no difference.
		rescaled := func(sum []hlo.Value) hlo.Value { return sum[1].Mul(sum[0].Eq(peak).Select(0, sum[0].Sub(peak)).Exp()) }
		return []hlo.Value{peak, rescaled(left).Add(rescaled(right))}
	})
	return sums[0].Add(sums[1].Log())
}

// runningExtreme returns the extreme so far, and the last place at which it occurs.
func runningExtreme(c *aten.Call, identity hlo.Value, combine func(hlo.Value, hlo.Operand) hlo.Value) []hlo.Value {
	x := c.Tensor("self")
	c.Require(aten.NotComplex(x.DType()), "it needs real numbers")
	best := scan(c, x, identity, combine)
	position := atLeast1D(x).Iota(c.Dim("dim", x.Rank())).Reshape(x.Dims()...)
	return []hlo.Value{best, scan(c, x.Eq(best).Or(x.IsNaN()).Select(position, 0), 0, hlo.Value.Max).Convert(hlo.Int64)}
}
