package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// These ops work on a float's bits, where XLA neither flushes subnormals nor loses the sign of a zero.
func init() {
	aten.Binary("copysign", aten.Promotion{Accepts: aten.NotComplex, ToFloat: true, Exact: true}, withSignOf)
	aten.Binary("nextafter", aten.Promotion{Accepts: hlo.DType.IsFloat, Exact: true}, func(x, y hlo.Value) hlo.Value {
		from, to := ordinal(x), ordinal(y)
		outward := from.Lt(to).Ne(signBit(x))
		stepped := outward.Select(x.SignedBits().Add(1), x.SignedBits().Sub(1))
		next := from.Eq(to).Select(y.SignedBits(), from.Eq(0).Select(y.SignedBits().And(signMask(y)).Or(1), stepped))
		return x.IsNaN().Or(y.IsNaN()).Select(x.Const(math.NaN()).SignedBits(), next).Bitcast(x.DType())
	})
	aten.RegisterN("frexp", func(c *aten.Call) []hlo.Value {
		x := c.RealOpMath("self")
		c.StridesLike(0, "self")
		c.StridesLike(1, "self")
		mantissa, exponent := splitFloat(x)
		return []hlo.Value{c.Narrowed(mantissa), exponent.Convert(hlo.Int32)}
	})
	aten.Register("ldexp", func(c *aten.Call) hlo.Value {
		if !c.View("self").DType.IsFloat() || c.View("other").DType.IsInexact() {
			x := c.Promote(aten.ToFloat, 0, 1)
			return x[0].Mul(c.Rounded(x[1].Const(2).Pow(x[1])))
		}
		c.Follow(c.View("self"))
		c.Follow(c.View("other"))
		return timesPowerOfTwo(c.RealOpMath("self"), c.Tensor("other"))
	})
}

func signMask(x hlo.Value) int { return -1 << (8*x.DType().Size() - 1) }

func signBit(x hlo.Value) hlo.Value {
	if x.DType().IsFloat() {
		x = x.SignedBits()
	}
	return x.Lt(0)
}

func withSignOf(x, y hlo.Value) hlo.Value {
	return x.MagnitudeBits().Or(y.SignedBits().And(signMask(y))).Bitcast(x.DType())
}

// splitFloat returns a mantissa of magnitude in [0.5, 1), and an exponent. Zero, infinity and NaN stay whole.
func splitFloat(x hlo.Value) (mantissa, exponent hlo.Value) {
	shift, bias := exponentField(x.DType())
	magnitude := x.MagnitudeBits()
	// A subnormal's bits count multiples of the smallest one.
	subnormal := magnitude.Lt(1 << shift)
	bits := subnormal.Select(magnitude.Convert(x.DType()).SignedBits(), magnitude)
	exponent = bits.ShiftRight(shift).Sub(subnormal.Select(bits.Const(2*(bias-1)+shift), bias-1))
	mantissa = bits.And(1<<shift - 1).Or((bias - 1) << shift).Or(x.SignedBits().And(signMask(x))).Bitcast(x.DType())
	ordinary := x.IsFinite().And(magnitude.Ne(0))
	return ordinary.Select(mantissa, x), ordinary.Select(exponent, 0)
}

// timesPowerOfTwo scales in three steps, since the power may be out of range where the product is not.
func timesPowerOfTwo(x, exponent hlo.Value) hlo.Value {
	shift, bias := exponentField(x.DType())
	left := exponent.Convert(hlo.Int64).Max(-3 * bias).Min(3 * bias).Convert(x.SignedBits().DType())
	for range 3 {
		step := left.Max(1 - bias).Min(bias)
		x, left = x.Mul(step.Add(bias).ShiftLeft(shift).Bitcast(x.DType())), left.Sub(step)
	}
	return x
}
