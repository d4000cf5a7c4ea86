package rules

import (
	"cmp"
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Binary("eq", aten.ExactAll, isEqual)
	aten.Binary("ne", aten.ExactAll, isUnequal)
	aten.Binary("lt", aten.ExactReal, isLess)
	aten.Binary("le", aten.ExactReal, isAtMost)
	aten.Binary("gt", aten.ExactReal, isGreater)
	aten.Binary("ge", aten.ExactReal, isAtLeast)
	aten.Unary("isnan", aten.ExactAll, hlo.Value.IsNaN)
	aten.Unary("isinf", aten.ExactAll, infinite)
	predicate("isposinf", func(x hlo.Value) hlo.Value { return infinite(x).And(x.Gt(0)) })
	predicate("isneginf", func(x hlo.Value) hlo.Value { return infinite(x).And(x.Lt(0)) })
	predicate("signbit", signBit)
	aten.Pointwise("nan_to_num", 1, aten.ExactAll, func(c *aten.Call, x []hlo.Value) hlo.Value {
		c.Require(c.DType(x[0].DType()) == x[0].DType(), "out must be %v", x[0].DType())
		c.StridesLike(0, "self")
		if x[0].DType().IsComplex() {
			return madeFinite(c, x[0].Real()).Complex(madeFinite(c, x[0].Imag()))
		}
		return madeFinite(c, x[0])
	})
	aten.Pointwise("heaviside", 2, aten.ExactReal, func(c *aten.Call, x []hlo.Value) hlo.Value {
		dtype := c.View("self").DType
		c.Require(c.View("values").DType == dtype && c.DType(dtype) == dtype, "its tensors must have one dtype")
		return x[0].IsNonZero().Select(isGreater(x[0], 0).Convert(dtype), x[1])
	})

	aten.Unary("bitwise_not", aten.OnBits, hlo.Value.Not)
	aten.Binary("bitwise_and", aten.OnBits, hlo.Value.And)
	aten.Binary("bitwise_or", aten.OnBits, hlo.Value.Or)
	aten.Binary("bitwise_xor", aten.OnBits, hlo.Value.Xor)
	aten.Binary("bitwise_left_shift __lshift__ __ilshift__", aten.OnIntegers, hlo.Value.ShiftLeft)
	aten.Binary("bitwise_right_shift __rshift__ __irshift__", aten.OnIntegers, hlo.Value.ShiftRight)

	aten.Unary("logical_not", aten.ExactAll, func(x hlo.Value) hlo.Value { return x.IsNonZero().Not() })
	aten.Binary("logical_and", aten.ExactAll, func(x, y hlo.Value) hlo.Value { return x.IsNonZero().And(y.IsNonZero()) })
	aten.Binary("logical_or", aten.ExactAll, func(x, y hlo.Value) hlo.Value { return x.IsNonZero().Or(y.IsNonZero()) })
	aten.Binary("logical_xor", aten.ExactAll, func(x, y hlo.Value) hlo.Value { return x.IsNonZero().Xor(y.IsNonZero()) })

	aten.Binary("maximum", aten.ExactReal, atLeast)
	aten.Binary("minimum", aten.ExactReal, atMost)
	aten.Binary("fmax", aten.ExactReal, func(x, y hlo.Value) hlo.Value { return isLess(x, y).Or(x.IsNaN()).Select(y, x) })
	aten.Binary("fmin", aten.ExactReal, func(x, y hlo.Value) hlo.Value { return isGreater(x, y).Or(x.IsNaN()).Select(y, x) })
	aten.Pointwise("clamp_min", 2, aten.ExactReal, func(c *aten.Call, x []hlo.Value) hlo.Value { return atLeast(x[0], clampBound(c, 1, x[0].DType(), -1)) })
	aten.Pointwise("clamp_max", 2, aten.ExactReal, func(c *aten.Call, x []hlo.Value) hlo.Value { return atMost(x[0], clampBound(c, 1, x[0].DType(), 1)) })
	aten.Register("clamp", func(c *aten.Call) hlo.Value {
		given := []int{0}
		for _, name := range []string{"min", "max"} {
			if c.Has(name) {
				given = append(given, c.Position(name))
			}
		}
		x := c.Promote(aten.ExactReal, given...)[0]
		c.Require(len(given) > 1 && x.DType() != hlo.Bool, "it needs a bound, and numbers to clamp")
		if c.Has("min") {
			x = atLeast(x, clampBound(c, c.Position("min"), x.DType(), -1))
		}
		if c.Has("max") {
			x = atMost(x, clampBound(c, c.Position("max"), x.DType(), 1))
		}
		return x
	})

	aten.Register("where", func(c *aten.Call) hlo.Value {
		condition := c.Tensor("condition")
		if condition.DType() != hlo.Bool {
			aten.Decline("its condition is not bool")
		}
		c.Follow(c.View("condition"))
		x := c.Promote(aten.ExactAll, 1, 2)
		c.Require(c.DType(x[0].DType()) == x[0].DType(), "out must be %v", x[0].DType())
		return condition.Select(x[0], x[1])
	})
	aten.Register("masked_fill", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		c.Require(len(c.View("value").Sizes) == 0, "value must have no dimensions")
		if c.IsTensor("value") {
			failIfOverflows(c, c.Tensor("value"), x.DType())
		}
		return c.Tensor("mask").Select(c.Scalar("value", x.DType()), x)
	})
	aten.Register("isin", func(c *aten.Call) hlo.Value {
		c.Require(aten.NotBool(c.ArgAt(0).DType()) && aten.NotBool(c.ArgAt(1).DType()), "it takes no bools")
		x := c.Promote(aten.ExactReal, 0, 1)
		c.Unfollow()
		found := isEqual(x[0].Unsqueeze(x[0].Rank()), x[1].Flatten()).Any(x[0].Rank())
		if c.Bool("invert") {
			return found.Not()
		}
		return found
	})
	aten.RegisterN("equal", func(c *aten.Call) []hlo.Value {
		c.Return(0, aten.BoolArg(len(c.Measured()) > 0 && c.Measured()[0] != 0))
		return []hlo.Value{{}}
	}).Measuring(func(c *aten.Call) hlo.Value {
		x := c.Promote(aten.ExactAll, 0, 1)
		if !x[0].Type().Equal(x[1].Type()) {
			return hlo.Value{}
		}
		return isEqual(x[0], x[1]).All(x[0].AllDims()...)
	})
}

// clampBound reads a lower bound if side is -1, and an upper one if it is 1. A number that lies beyond
// an integer dtype on its own side binds nothing, and one beyond the other side is refused.
func clampBound(c *aten.Call, position int, dtype hlo.DType, side int) hlo.Value {
	if !dtype.IsInteger() || dtype.Size() == 8 || !c.ArgAt(position).IsNumber() {
		return c.ScalarAt(position, dtype)
	}
	low, high := 0, 1<<(8*dtype.Size())-1
	if dtype.IsSigned() {
		low, high = -high/2-1, high/2
	}
	saturated := func(a aten.Args) int { return min(max(a.At(position).AsInt(), low), high) }
	c.EachCall("a bound is outside the dtype", func(a aten.Args) bool { return cmp.Compare(a.At(position).AsInt(), saturated(a)) != -side })
	return c.Derive(dtype, func(a aten.Args) aten.Arg { return aten.IntArg(saturated(a)) })
}

// predicate registers a test of real numbers whose out= must be bool.
func predicate(name string, test func(hlo.Value) hlo.Value) {
	aten.Pointwise(name, 1, aten.ExactReal, func(c *aten.Call, x []hlo.Value) hlo.Value {
		c.Require(c.DType(hlo.Bool) == hlo.Bool, "out must be bool")
		return test(x[0])
	})
}

func infinite(x hlo.Value) hlo.Value {
	switch {
	case x.DType().IsComplex():
		return infinite(x.Real()).Or(infinite(x.Imag()))
	case x.DType().IsFloat():
		return aten.Widened(x).Abs().Eq(math.Inf(1))
	}
	return x.Builder().Zeros(hlo.Bool, x.Dims()...)
}

func madeFinite(c *aten.Call, x hlo.Value) hlo.Value {
	if !x.DType().IsFloat() {
		return x
	}
	given := func(name string, fallback float64) hlo.Value {
		if !c.Has(name) {
			return x.Const(fallback)
		}
		return c.Converted(name, x.DType())
	}
	largest := x.DType().LargestFloat()
	bounded := infinite(x).Select(x.Gt(0).Select(given("posinf", largest), given("neginf", -largest)), x)
	return x.IsNaN().Select(given("nan", 0), bounded)
}

// failIfOverflows checks a tensor that stands for a number, as Call.Scalar checks a number.
func failIfOverflows(c *aten.Call, value hlo.Value, dtype hlo.DType) {
	if dtype == hlo.Bool || value.DType() == dtype || value.DType() == hlo.Bool {
		return
	}
	x := value.Real()
	var overflows hlo.Value
	switch limit := math.Ldexp(1, 8*dtype.Size()); {
	case dtype.IsInexact():
		x = x.Convert(aten.PromoteTypes(x.DType(), hlo.Float32))
		overflows = x.IsFinite().And(x.Abs().Gt(dtype.Real().LargestFloat()))
	case x.DType().IsFloat() && dtype.IsSigned():
		overflows = aten.Widened(x).Ge(-limit / 2).And(aten.Widened(x).Le(limit/2 - 1)).Not()
	case x.DType().IsFloat():
		overflows = x.Ge(0).And(aten.Widened(x).Le(limit - 1)).Not()
	default:
		// A negative integer may wrap once into an unsigned dtype.
		x = x.Convert(hlo.Int64)
		if dtype.IsUnsigned() {
			x = x.Abs()
		}
		overflows = x.Convert(dtype).Convert(hlo.Int64).Ne(x)
	}
	if !dtype.IsComplex() {
		overflows = overflows.Or(value.Imag().Ne(0))
	}
	c.Fail(overflows, fault.Runtime, "value cannot be converted to the tensor's dtype without overflow")
}
