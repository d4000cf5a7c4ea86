package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// Exponents for which PyTorch uses a cheaper or more exact formula.
var specialExponents = []float64{0, 1, 2, 3, 0.5, -0.5, -1, -2}

func init() {
	aten.Pointwise("add", 2, aten.OnAll, func(c *aten.Call, x []hlo.Value) hlo.Value {
		return x[0].Add(scaled(c, x[1], 2))
	}).Branching(isUnscaled(2))
	aten.Pointwise("sub", 2, aten.OnNumbers, func(c *aten.Call, x []hlo.Value) hlo.Value {
		return subtract(c, x[0], x[1])
	}).Branching(isUnscaled(2))
	aten.Register("rsub", func(c *aten.Call) hlo.Value {
		x := c.Promote(aten.OnNumbers, 1, 0)
		return subtract(c, x[0], x[1])
	}).Branching(isUnscaled(2))
	aten.Binary("mul", aten.OnAll.WithWideScalar(), hlo.Value.Mul)
	aten.Unary("neg", aten.OnNumbers, hlo.Value.Neg)
	aten.Unary("abs", aten.OnNumbers, hlo.Value.Abs)
	aten.Unary("reciprocal", aten.ToFloat, reciprocal)

	aten.Register("div", func(c *aten.Call) hlo.Value {
		mode := c.String("rounding_mode")
		if !c.Has("rounding_mode") {
			x := c.Promote(aten.ToFloat.WithWideScalar(), 0, 1)
			return x[0].Div(x[1])
		}
		c.Require(mode == "floor" || mode == "trunc", "rounding_mode cannot be %q", mode)
		x := c.Promote(aten.OnReals.WithWideScalar(), 0, 1)
		if mode == "floor" {
			return floorDivide(x[0], divisor(c, x[1]))
		}
		quotient := x[0].Div(divisor(c, x[1]))
		if x[1].Rank() > 0 {
			quotient = c.Narrowed(quotient)
		}
		return truncate(quotient)
	}).Foreach()
	aten.Pointwise("floor_divide", 2, aten.OnReals.WithWideScalar(), func(c *aten.Call, x []hlo.Value) hlo.Value { return floorDivide(x[0], divisor(c, x[1])) })
	aten.Pointwise("fmod", 2, aten.OnReals, func(c *aten.Call, x []hlo.Value) hlo.Value { return x[0].Rem(divisor(c, x[1])) })
	aten.Pointwise("remainder", 2, aten.OnReals, func(c *aten.Call, x []hlo.Value) hlo.Value {
		rest := x[0].Rem(divisor(c, x[1]))
		return signsDiffer(rest, x[1]).Select(rest.Add(x[1]), rest)
	})

	aten.Binary("gcd", aten.OnIntegers, commonDivisor)
	aten.Binary("lcm", aten.OnIntegers, func(x, y hlo.Value) hlo.Value {
		shared := commonDivisor(x, y)
		// As in C, narrow integers multiply in 32 bits, and wrap only after the sign is dropped.
		wide := aten.PromoteTypes(x.DType(), hlo.Int32)
		return shared.Eq(0).Select(0, x.Div(shared).Convert(wide).Mul(y.Convert(wide)).Abs().Convert(x.DType()))
	})

	aten.Pointwise("pow", 2, aten.OnAll, power).Branching(func(a aten.Args) int {
		if exponent := a.At(1); exponent.IsNumber() && exponent.Imag == 0 {
			return slices.Index(specialExponents, exponent.AsFloat())
		}
		return -1
	})

	aten.Pointwise("addcmul", 3, aten.OnNumbers, func(c *aten.Call, x []hlo.Value) hlo.Value {
		return x[0].Add(scaled(c, x[1], 3).Mul(x[2]))
	}).Branching(isUnscaled(3))
	aten.Pointwise("addcdiv", 3, aten.OnInexact, func(c *aten.Call, x []hlo.Value) hlo.Value {
		c.Require(c.View("tensor1").DType.IsInexact() || c.View("tensor2").DType.IsInexact(), "it does not divide integers")
		return x[0].Add(scaled(c, x[1], 3).Div(x[2]))
	}).Branching(isUnscaled(3))
	aten.Register("lerp", func(c *aten.Call) hlo.Value {
		x := c.Promote(aten.Promotion{Accepts: aten.OnInexact.Accepts, WideScalar: c.ArgAt(2).View.DType == hlo.Invalid}, 0, 1, 2)
		weight := &c.ArgAt(2).View
		c.Require(c.ArgAt(0).DType() == c.ArgAt(1).DType() && (len(weight.Sizes) == 0 || weight.DType == c.ArgAt(0).DType()),
			"its operands must have one dtype")
		c.Require(c.ArgAt(0).DType().IsComplex() || aten.NotComplex(c.ArgAt(2).DType()), "weight cannot be complex")
		return between(x[0], x[1], x[2])
	}).Foreach()
}

// between interpolates from the nearer end, which makes weights 0 and 1 exact.
func between(start, end, weight hlo.Value) hlo.Value {
	near := weight.Abs().Lt(0.5)
	return near.Select(start, end).Add(near.Select(weight, weight.Sub(1)).Mul(end.Sub(start)))
}

// isUnscaled tells a factor left at its default, the int 1, from one that a schedule may change.
func isUnscaled(position int) func(aten.Args) int {
	return func(a aten.Args) int {
		factor := a.At(position)
		return aten.BoolArg(factor.Kind == aten.None || factor.Kind == aten.Int && factor.Int == 1).Int
	}
}

// scaled multiplies x by the optional factor at position. The rule must branch on isUnscaled.
func scaled(c *aten.Call, x hlo.Value, position int) hlo.Value {
	if c.Branch() == 1 {
		if x.DType().IsComplex() {
			// PyTorch multiplies by 1 all the same, so an infinity in one part makes NaN of the other.
			return x.Mul(1)
		}
		return x
	}
	factor := c.ArgAt(position).DType()
	if position == 2 {
		c.Require(aten.Category(factor) <= max(aten.Category(x.DType()), aten.Category(hlo.Int64)) && (factor != hlo.Bool || x.DType() == hlo.Bool),
			"alpha cannot be %v for %v tensors", factor, x.DType())
		// PyTorch rounds alpha to the tensors' dtype, but not the value of addcmul and addcdiv.
		return x.Mul(aten.Widened(c.ScalarAt(position, c.NarrowDType)))
	}
	return x.Mul(c.ScalarAt(position, x.DType()))
}

func subtract(c *aten.Call, x, y hlo.Value) hlo.Value {
	c.Require(c.ArgAt(0).DType() != hlo.Bool && c.ArgAt(1).DType() != hlo.Bool, "it does not subtract bools")
	return x.Sub(scaled(c, y, 2))
}

// divisor returns y, having arranged for an integer zero to raise.
func divisor(c *aten.Call, y hlo.Value) hlo.Value {
	switch {
	case !y.DType().IsInteger():
	case c.ArgAt(1).IsNumber():
		// The number wraps to the dtype first.
		spareBits := 64 - 8*y.DType().Size()
		c.EachCall("ZeroDivisionError", func(a aten.Args) bool { return a.At(1).AsInt()<<spareBits != 0 })
	case !c.ArgAt(0).View.IsEmpty():
		c.Fail(y.Eq(0), fault.Runtime, "ZeroDivisionError")
	}
	return y
}

// signsDiffer marks the remainders of truncating division that flooring division would change.
func signsDiffer(rest, y hlo.Value) hlo.Value { return rest.Ne(0).And(rest.Lt(0).Ne(y.Lt(0))) }

func floorDivide(x, y hlo.Value) hlo.Value {
	rest := x.Rem(y)
	if x.DType().IsInteger() {
		return x.Div(y).Sub(signsDiffer(rest, y).Convert(x.DType()))
	}
	// Flooring x/y would be off by one where the quotient rounds up to a whole number.
	quotient := x.Sub(rest).Div(y).Sub(signsDiffer(rest, y).Convert(x.DType())).Round()
	return y.Eq(0).Select(x.Div(y), quotient.Eq(0).Select(x.Div(y).Mul(0), quotient))
}

func truncate(x hlo.Value) hlo.Value {
	if !x.DType().IsFloat() {
		return x
	}
	return x.Lt(0).Select(x.Ceil(), x.Floor())
}

func power(c *aten.Call, operands []hlo.Value) hlo.Value {
	x, exponent := operands[0], operands[1]
	if c.ArgAt(1).IsNumber() {
		c.Unfollow()
		c.Follow(&c.ArgAt(0).View)
		if !x.DType().IsInexact() {
			c.EachCall("integers have no negative powers", func(a aten.Args) bool { return a.At(1).AsFloat() >= 0 })
		}
	}
	if c.Branch() >= 0 {
		switch specialExponents[c.Branch()] {
		case 0:
			return x.Full(1)
		case 1:
			return x
		case 2:
			return x.Square()
		case 3:
			return x.Square().Mul(x)
		case 0.5:
			return x.Sqrt()
		case -0.5:
			return x.Rsqrt()
		case -1:
			return reciprocal(x)
		case -2:
			return reciprocal(x.Square())
		}
	}
	if x.DType().IsInteger() {
		return integerPower(x, exponent)
	}
	return x.Pow(exponent)
}

// integerPower wraps on overflow as PyTorch does. XLA's own looks at only six bits of the exponent.
func integerPower(x, exponent hlo.Value) hlo.Value {
	pair := hlo.Broadcast(x, exponent)
	state := hlo.While([]hlo.Value{pair[0].Full(1), pair[0], pair[1].Abs()},
		func(s []hlo.Value) hlo.Value { return anywhere(s[2].Gt(0)) },
		func(s []hlo.Value) []hlo.Value {
			return []hlo.Value{s[2].And(1).Eq(1).Select(s[0].Mul(s[1]), s[0]), s[1].Square(), s[2].ShiftRight(1)}
		})
	return exponent.Lt(0).And(x.Abs().Ne(1)).Select(0, state[0])
}

// commonDivisor is Euclid's algorithm.
func commonDivisor(x, y hlo.Value) hlo.Value {
	return hlo.While(hlo.Broadcast(x.Abs(), y.Abs()),
		func(s []hlo.Value) hlo.Value { return anywhere(s[0].Ne(0)) },
		func(s []hlo.Value) []hlo.Value {
			done := s[0].Eq(0)
			return []hlo.Value{done.Select(0, s[1].Rem(s[0])), done.Select(s[1], s[0])}
		})[1]
}
