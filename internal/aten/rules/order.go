package rules

import "torchtpu-go/internal/hlo"

// These comparisons and extremes tell denormals from zero, and from each other.

// ordinal numbers floats in their order, with zero for both zeros.
func ordinal(x hlo.Value) hlo.Value {
	magnitude := x.MagnitudeBits()
	return signBit(x).Select(magnitude.Neg(), magnitude)
}

func ordering(compare func(hlo.Value, hlo.Operand) hlo.Value, x hlo.Value, other hlo.Operand) hlo.Value {
	y := x.Const(other)
	return hlo.Unflushed(x.DType(), func() hlo.Value { return compare(x, y) }, func() hlo.Value {
		return compare(ordinal(x), ordinal(y)).And(x.Eq(x)).And(y.Eq(y))
	})
}

func isLess(x hlo.Value, y hlo.Operand) hlo.Value    { return ordering(hlo.Value.Lt, x, y) }
func isAtMost(x hlo.Value, y hlo.Operand) hlo.Value  { return ordering(hlo.Value.Le, x, y) }
func isGreater(x hlo.Value, y hlo.Operand) hlo.Value { return ordering(hlo.Value.Gt, x, y) }
func isAtLeast(x hlo.Value, y hlo.Operand) hlo.Value { return ordering(hlo.Value.Ge, x, y) }

func isEqual(x, y hlo.Value) hlo.Value {
	if x.DType().IsComplex() {
		return isEqual(x.Real(), y.Real()).And(isEqual(x.Imag(), y.Imag()))
	}
	return ordering(hlo.Value.Eq, x, y)
}

func isUnequal(x, y hlo.Value) hlo.Value {
	if !x.DType().IsInexact() {
		return x.Ne(y)
	}
	return isEqual(x, y).Not()
}

// atLeast and atMost are Max and Min. As in PyTorch, x wins a tie, which shows in the sign of a zero.
func atLeast(x, bound hlo.Value) hlo.Value {
	if !x.DType().IsFloat() {
		// Package hlo can bound the result of Max.
		return x.Max(bound)
	}
	return isLess(x, bound).Or(bound.IsNaN()).Select(bound, x)
}

func atMost(x, bound hlo.Value) hlo.Value {
	if !x.DType().IsFloat() {
		return x.Min(bound)
	}
	return isGreater(x, bound).Or(bound.IsNaN()).Select(bound, x)
}

func greatest(x hlo.Value, dims ...int) hlo.Value {
	return extreme(x, x.Builder().Greatest, func(x hlo.Value) hlo.Value { return x.Amax(dims...) })
}

func least(x hlo.Value, dims ...int) hlo.Value {
	return extreme(x, x.Builder().Lowest, func(x hlo.Value) hlo.Value { return x.Amin(dims...) })
}

// extreme applies a reduction or a scan that takes maxima or minima. winner gives the integer that beats all others in it.
func extreme(x hlo.Value, winner func(hlo.DType) hlo.Value, reduce func(hlo.Value) hlo.Value) hlo.Value {
	// This orders the bits as their floats, and is its own inverse. It turns either winner into a NaN.
	flipped := func(bits hlo.Value) hlo.Value { return bits.Lt(0).Select(bits.Xor(^signMask(x)), bits) }
	return hlo.Unflushed(x.DType(), func() hlo.Value { return reduce(x) }, func() hlo.Value {
		keys := flipped(x.SignedBits())
		return flipped(reduce(x.IsNaN().Select(winner(keys.DType()), keys))).Bitcast(x.DType())
	})
}
