package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// PyTorch builds rand, randn, randint and their like from empty and these in-place forms.
func init() {
	aten.Register("uniform", func(c *aten.Call) hlo.Value {
		largest := c.View("self").DType.Real().LargestFloat()
		c.EachCall("the range is reversed, or does not fit the dtype", func(a aten.Args) bool {
			from, to := a.Get("from").Float, a.Get("to").Float
			return -largest <= from && from <= to && to <= largest && to-from <= largest
		})
		return drawn(c, func(dtype hlo.DType, dims []int) hlo.Value {
			from, to := aten.Widened(c.Scalar("from", dtype)), aten.Widened(c.Scalar("to", dtype))
			x := aten.Widened(unitInterval(c.RandomKey(), dtype, dims).Mul(to.Sub(from)).Add(from).Convert(dtype))
			// Rounding may reach the upper bound, which is excluded.
			return x.Ge(to).Select(from, x)
		})
	})
	aten.Register("normal", normal)
	aten.Register("exponential", func(c *aten.Call) hlo.Value {
		return drawnFloats(c, func(wide hlo.DType, dims []int) hlo.Value {
			return unitExponential(c.RandomKey(), wide, dims).Div(positiveNumber(c, "lambd", wide))
		})
	})
	aten.Register("cauchy", func(c *aten.Call) hlo.Value {
		return drawnFloats(c, func(wide hlo.DType, dims []int) hlo.Value {
			angle := unitInterval(c.RandomKey(), wide, dims).Sub(0.5).Mul(math.Pi)
			return angle.Tan().Mul(positiveNumber(c, "sigma", wide)).Add(c.Scalar("median", wide))
		})
	})
	aten.Register("log_normal", func(c *aten.Call) hlo.Value {
		return drawnFloats(c, func(wide hlo.DType, dims []int) hlo.Value {
			return standardNormal(c.RandomKey(), wide, dims).Mul(positiveNumber(c, "std", wide)).Add(c.Scalar("mean", wide)).Exp()
		})
	})
	aten.Register("geometric", func(c *aten.Call) hlo.Value {
		c.Require(aten.OnReals.Accepts(c.View("self").DType), "it draws only real numbers")
		c.EachCall("p must lie between 0 and 1", func(a aten.Args) bool { return a.Get("p").Float > 0 && a.Get("p").Float < 1 })
		return drawn(c, func(dtype hlo.DType, dims []int) hlo.Value {
			wide := aten.PromoteTypes(dtype, hlo.Float32)
			rate := c.Derive(wide, func(a aten.Args) aten.Arg { return aten.FloatArg(-math.Log1p(-a.Get("p").Float)) })
			return unitExponential(c.RandomKey(), wide, dims).Div(rate).Ceil()
		})
	})
	aten.Register("bernoulli", bernoulli)
	aten.Register("random", randomIntegers).Varying("from", "to")
	aten.Register("randperm", func(c *aten.Call) hlo.Value {
		_, order := sorted(randomWords(c.RandomKey(), []int{c.Int("n")}), 0, false)
		return order.Convert(c.DType(hlo.Int64))
	})

	aten.RegisterN("native_dropout", func(c *aten.Call) []hlo.Value {
		x := c.RealOpMath("input")
		c.StridesLike(0, "input")
		c.StridesLike(1, "input")
		if c.Has("train") && !c.Bool("train") {
			return []hlo.Value{c.Narrowed(x), c.Bits(hlo.Bool, 1).BroadcastTo(x.Dims())}
		}
		dropped, kept := dropout(c, x, c.RandomKey(), "p")
		return []hlo.Value{c.Narrowed(dropped), kept}
	})
	aten.Pointwise("native_dropout_backward", 3, aten.OnFloats, func(_ *aten.Call, x []hlo.Value) hlo.Value { return x[0].Mul(x[1]).Mul(x[2]) })
}

// drawn returns draws of the dtype and size of self. A complex number's parts are drawn apart.
func drawn(c *aten.Call, draw func(dtype hlo.DType, dims []int) hlo.Value) hlo.Value {
	self := c.View("self")
	c.StridesLike(0, "self")
	x := draw(self.DType.Real(), self.Sizes)
	if self.DType.IsComplex() {
		x = x.Complex(draw(self.DType.Real(), self.Sizes))
	}
	return x.Convert(self.DType)
}

// drawnFloats is drawn for real distributions. They are drawn in the dtype that self computes in.
func drawnFloats(c *aten.Call, draw func(wide hlo.DType, dims []int) hlo.Value) hlo.Value {
	c.Require(c.View("self").DType.IsFloat(), "it draws only floats")
	return drawn(c, func(dtype hlo.DType, dims []int) hlo.Value { return draw(aten.OpMathType(dtype), dims) })
}

// unitExponential never draws zero, so that its draws can be divided by.
func unitExponential(key hlo.Value, dtype hlo.DType, dims []int) hlo.Value {
	return unitInterval(key, dtype, dims).Max(math.Ldexp(1, -dtype.SignificandBits()-1)).Neg().Log1p().Neg()
}

func normal(c *aten.Call) hlo.Value {
	dtype, dims := c.DefaultDType(), c.Ints("size")
	for _, name := range []string{"std", "mean", "self"} {
		if c.IsTensor(name) {
			dtype, dims = c.View(name).DType, hlo.BroadcastDims(dims, c.View(name).Sizes)
		}
	}
	c.NarrowDType = c.DType(dtype)
	c.Require(c.NarrowDType.IsInexact(), "it draws only floats")
	wide := aten.OpMathType(c.NarrowDType)
	std := c.Scalar("std", wide.Real())
	if c.IsTensor("std") {
		c.Require(aten.NotComplex(c.View("std").DType), "std cannot be complex")
		c.Fail(std.Ge(0).Not(), fault.Runtime, "normal expects all elements of std >= 0.0")
	} else {
		notNegative(c, "std")
	}
	x := standardNormal(c.RandomKey(), wide.Real(), dims).Mul(std)
	if wide.IsComplex() {
		x = x.Complex(standardNormal(c.RandomKey(), wide.Real(), dims).Mul(std)).Div(math.Sqrt2)
	}
	return x.Add(c.Scalar("mean", wide))
}

// probability returns an argument that must lie from zero to one.
func probability(c *aten.Call, name string, dtype hlo.DType) hlo.Value {
	p := c.Scalar(name, dtype)
	if c.IsTensor(name) {
		c.Require(c.View(name).DType.IsFloat(), "probabilities must be floats")
		c.Fail(p.Ge(0).And(p.Le(1)).Not(), fault.Runtime, "a probability is not between 0 and 1")
	} else {
		c.EachCall("the probability is not between 0 and 1", func(a aten.Args) bool { return a.Get(name).AsFloat() >= 0 && a.Get(name).AsFloat() <= 1 })
	}
	return p
}

func bernoulli(c *aten.Call) hlo.Value {
	self, name := c.View("self"), "self"
	if c.Has("p") {
		name = "p"
	}
	c.Require(aten.NotComplex(self.DType), "it draws no complex numbers")
	p := probability(c, name, hlo.Float32).BroadcastTo(self.Sizes)
	return unitInterval(c.RandomKey(), hlo.Float32, self.Sizes).Lt(p).Convert(c.DType(self.DType))
}

// dropout zeroes elements with the probability in the named argument, and scales up the rest.
func dropout(c *aten.Call, x, key hlo.Value, name string) (dropped, kept hlo.Value) {
	return dropWith(x, key, probability(c, name, hlo.Float32), dropoutScale(c, name, x.DType()))
}

func dropWith(x, key, probability, scale hlo.Value) (dropped, kept hlo.Value) {
	kept = keptIn(key, x.Dims(), probability)
	return x.Mul(kept.Convert(x.DType())).Mul(scale), kept
}

// dropoutScale returns the factor that keeps the mean, given the argument with the probability of a drop.
func dropoutScale(c *aten.Call, name string, dtype hlo.DType) hlo.Value {
	return c.Derive(dtype, func(a aten.Args) aten.Arg {
		if p := a.Get(name).Float; p < 1 {
			return aten.FloatArg(1 / (1 - p))
		}
		return aten.FloatArg(0)
	})
}

// randomIntegers draws from [from, to). With no upper bound, it reaches the dtype's last exact integer.
func randomIntegers(c *aten.Call) hlo.Value {
	self := c.View("self")
	c.Require(aten.NotComplex(self.DType), "it draws no complex numbers")
	dtype, last := self.DType, 1
	switch {
	case dtype.IsFloat():
		last = 1 << dtype.SignificandBits()
	case dtype.IsSigned() || dtype == hlo.Uint64:
		last = math.MaxInt64 >> (64 - 8*dtype.Size())
	case dtype.IsUnsigned():
		last = 1<<(8*dtype.Size()) - 1
	}
	bounds := func(a aten.Args) (from, through int) {
		from, through = a.Get("from").Int, last
		switch to := a.Get("to"); {
		case to.Kind != aten.None:
			through = to.Int - 1
		case from == math.MinInt64:
			return from, math.MaxInt64
		}
		if dtype.IsFloat() {
			return withinRounding(from, through, dtype)
		}
		return from, through
	}
	c.EachCall("the range is empty, or does not fit the dtype", func(a aten.Args) bool {
		from, through := bounds(a)
		switch to := a.Get("to"); {
		case to.Kind == aten.None && from == math.MinInt64:
			return dtype == hlo.Int64 || dtype == hlo.Float64 || dtype == hlo.Float32 || dtype == hlo.BFloat16
		case from > through || to.Kind != aten.None && to.Int == math.MinInt64:
			return false
		case dtype.IsFloat():
			return max(-float64(from), float64(through)) <= dtype.LargestFloat() && (to.Kind != aten.None || from < last)
		case dtype.IsSigned():
			return from >= -last-1 && through <= last
		}
		return from >= 0 && through <= last
	})
	count := c.Derive(hlo.Uint64, func(a aten.Args) aten.Arg {
		from, through := bounds(a)
		return aten.IntArg(through - from + 1)
	})
	from := c.Derive(hlo.Int64, func(a aten.Args) aten.Arg { return aten.IntArg(a.Get("from").Int) })
	// A count of zero is the whole range of 64 bits, and XLA's remainder by zero is the dividend.
	return drawn(c, func(_ hlo.DType, dims []int) hlo.Value {
		return randomWords(c.RandomKey(), dims).Rem(count).Bitcast(hlo.Int64).Add(from)
	})
}

// withinRounding narrows a range of integers whose ends would round out of it in a float dtype, as PyTorch does.
func withinRounding(from, through int, dtype hlo.DType) (int, int) {
	// rounded returns the nearest number of the dtype, and how far apart its numbers are there.
	rounded := func(n int) (nearest, spacing float64) {
		_, exponent := math.Frexp(float64(n))
		spacing = math.Ldexp(1, max(exponent-dtype.SignificandBits(), 0))
		return math.RoundToEven(float64(n)/spacing) * spacing, spacing
	}
	if nearest, spacing := rounded(from + 1); nearest < float64(from) {
		from = int(nearest + spacing)
	}
	if nearest, spacing := rounded(through); nearest > float64(through) {
		through = int(nearest-spacing) - 1
	}
	return from, through
}
