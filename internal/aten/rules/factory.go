package rules

import (
	"cmp"
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// PyTorch builds zeros, full, clone, .to and their like from empty, fill_ and copy_.
func init() {
	aten.Register("fill", func(c *aten.Call) hlo.Value {
		c.Require(len(c.View("value").Sizes) == 0, "value must have no dimensions")
		return filled(c, c.Scalar("value", c.View("self").DType))
	})
	aten.Register("zero", func(c *aten.Call) hlo.Value { return filled(c, c.Zeros(c.View("self").DType)) }).Foreach()
	// Autograd's zeros that take no memory. Ours take none either, once XLA has fused them.
	aten.Register("_efficientzerotensor", func(c *aten.Call) hlo.Value { return c.Zeros(c.DType(c.DefaultDType()), c.Ints("size")...) })
	aten.Register("copy", func(c *aten.Call) hlo.Value {
		self := c.View("self")
		c.StridesLike(0, "self")
		return c.ConvertedAt(1, self.DType).BroadcastTo(self.Sizes)
	}).Foreach()

	aten.Register("arange", func(c *aten.Call) hlo.Value {
		dtype := hlo.Int64
		for _, name := range []string{"start", "end", "step"} {
			if c.Arg(name).Kind == aten.Float {
				dtype = c.DefaultDType()
			}
		}
		return shapedAsOut(c, progression(c, c.DType(dtype)))
	}).Branching(rangeLength)
	aten.Register("range", func(c *aten.Call) hlo.Value {
		dtype := c.DType(c.DefaultDType())
		if dtype.IsInteger() && !hasIntegerBounds(c.Args()) {
			aten.Decline("it truncates its bounds before it counts")
		}
		return shapedAsOut(c, progression(c, dtype))
	}).Branching(func(a aten.Args) int {
		if rangeLength(a) < 0 {
			return -1
		}
		return int(rangeSteps(a)) + 1
	})

	aten.Register("linspace", func(c *aten.Call) hlo.Value {
		dtype := spacedDType(c)
		wide := aten.OpMathType(dtype)
		if !dtype.IsInexact() {
			wide = hlo.Float64
		}
		return shapedAsOut(c, spacedBetweenBounds(c, dtype, wide).Convert(dtype))
	})
	aten.Register("logspace", func(c *aten.Call) hlo.Value {
		// The power magnifies the rounding of its exponent, so even floats need 64 bits here.
		dtype, wide := spacedDType(c), hlo.Float64
		if dtype.IsComplex() {
			wide = dtype
		}
		bounds := dtype
		if c.Int("steps") == 1 {
			bounds = wide
		}
		return shapedAsOut(c, c.Scalar("base", wide).Pow(spacedBetweenBounds(c, bounds, wide)).Convert(dtype))
	})

	// PyTorch's own kernel for this window dispatches on the device type, and knows none for ours.
	aten.Register("kaiser_window", func(c *aten.Call) hlo.Value {
		dtype, length := c.DType(c.DefaultDType()), c.Int("window_length")
		c.Require(dtype.IsFloat(), "it makes only floats")
		index := c.Iota(hlo.Int32, []int{length}, 0).Convert(aten.OpMathType(dtype))
		if length <= 1 {
			return index.Full(1).Convert(dtype)
		}
		span := index.Size(0).Convert(index.DType())
		if c.Has("periodic") && !c.Bool("periodic") {
			span = span.Sub(1)
		}
		beta := index.Const(12)
		if c.Has("beta") {
			beta = c.Scalar("beta", index.DType()).Abs()
		}
		x := index.Mul(span.Sub(index)).Sqrt().Mul(2).Div(span).Mul(beta)
		return scaledBesselI(0, x).Div(scaledBesselI(0, beta)).Mul(x.Sub(beta).Exp()).Convert(dtype)
	})

	aten.Register("eye", func(c *aten.Call) hlo.Value {
		sizes := []int{c.Int("n"), orElse(c.Arg("m"), c.Arg("n")).Int}
		return c.Iota(hlo.Int32, sizes, 0).Eq(c.Iota(hlo.Int32, sizes, 1)).Convert(c.DType(c.DefaultDType()))
	})
	aten.Register("tril_indices", func(c *aten.Call) hlo.Value { return bandIndices(c, -c.Int("row"), c.Int("offset")) })
	aten.Register("triu_indices", func(c *aten.Call) hlo.Value { return bandIndices(c, c.Int("offset"), c.Int("col")) })
}

var zeroArg, oneArg = aten.IntArg(0), aten.IntArg(1)

func orElse(arg, fallback *aten.Arg) *aten.Arg {
	if arg.Kind == aten.None {
		return fallback
	}
	return arg
}

func filled(c *aten.Call, value hlo.Value) hlo.Value {
	// PyTorch fills from a tensor by a copy, which refuses an expanded destination.
	c.WritesRepeats = !c.IsTensor("value")
	c.StridesLike(0, "self")
	return value.BroadcastTo(c.View("self").Sizes)
}

// shapedAsOut gives a sequence the shape of an out= that has as many elements, which PyTorch fills as it is.
func shapedAsOut(c *aten.Call, x hlo.Value) hlo.Value {
	if c.Has("out") && c.View("out").Type().Elements() == x.Dim(0) {
		return x.Reshape(c.View("out").Sizes...)
	}
	return x
}

func rangeBounds(a aten.Args) (start, end, step *aten.Arg) {
	return orElse(a.Get("start"), &zeroArg), a.Get("end"), orElse(a.Get("step"), &oneArg)
}

func hasIntegerBounds(a aten.Args) bool {
	start, end, step := rangeBounds(a)
	return start.Kind == aten.Int && end.Kind == aten.Int && step.Kind == aten.Int
}

func rangeSteps(a aten.Args) float64 {
	start, end, step := rangeBounds(a)
	if hasIntegerBounds(a) {
		return float64(end.Int-start.Int) / step.AsFloat()
	}
	return (end.AsFloat() - start.AsFloat()) / step.AsFloat()
}

// rangeLength returns the length of an arange, or -1 if PyTorch refuses its bounds.
func rangeLength(a aten.Args) int {
	start, end, step := rangeBounds(a)
	switch steps := rangeSteps(a); {
	case !(steps >= 0 && steps < math.MaxInt64) || math.IsInf(step.AsFloat(), 0):
		return -1
	case hasIntegerBounds(a) && end.Int != start.Int:
		return (end.Int-start.Int-cmp.Compare(step.Int, 0))/step.Int + 1
	default:
		return int(math.Ceil(steps))
	}
}

// progression returns start + i*step, for as many i as the rule's branch says.
func progression(c *aten.Call, dtype hlo.DType) hlo.Value {
	if start, end, step := rangeBounds(c.Args()); start.Kind == aten.Complex || end.Kind == aten.Complex || step.Kind == aten.Complex {
		aten.Decline("its bounds are complex")
	}
	c.Require(c.Branch() >= 0 && aten.NotBool(dtype) && !dtype.IsFloat8(), "the range is not valid for %v", dtype)
	wide := aten.OpMathType(dtype.Real())
	index := c.Iota(indexType(c.Branch()), []int{c.Branch()}, 0).Convert(wide)
	term := func(part func(*aten.Arg) aten.Arg) hlo.Value {
		start := c.Derive(wide, func(a aten.Args) aten.Arg { return part(orElse(a.Get("start"), &zeroArg)) })
		return index.Mul(c.Derive(wide, func(a aten.Args) aten.Arg { return part(orElse(a.Get("step"), &oneArg)) })).Add(start)
	}
	if wide != hlo.Float32 {
		return term(func(x *aten.Arg) aten.Arg { return *x }).Convert(dtype)
	}
	// The CPU computes in float64, which a TPU emulates. Two float32 terms keep about 36 bits:
	// products of a number's leading 12 bits are exact for short ranges, and the rest is small.
	leading := func(x *aten.Arg) aten.Arg {
		return aten.FloatArg(math.Float64frombits(math.Float64bits(x.AsFloat()) >> 41 << 41))
	}
	rest := func(x *aten.Arg) aten.Arg { return aten.FloatArg(x.AsFloat() - leading(x).Float) }
	return term(leading).Add(term(rest)).Convert(dtype)
}

func spacedDType(c *aten.Call) hlo.DType {
	start, end := c.Arg("start"), c.Arg("end")
	c.Require(len(start.View.Sizes)+len(end.View.Sizes) == 0, "the bounds must have no dimensions")
	if start.DType().IsComplex() || end.DType().IsComplex() {
		dtype := c.DType(c.DefaultDType().Complex())
		c.Require(dtype.IsComplex(), "complex bounds need a complex dtype")
		return dtype
	}
	dtype := c.DType(c.DefaultDType())
	c.Require(aten.NotBool(dtype) || c.Int("steps") < 2, "it makes no bools")
	return dtype
}

// spacedBetweenBounds rounds the start and end arguments to one dtype, and spaces steps in another.
func spacedBetweenBounds(c *aten.Call, bounds, wide hlo.DType) hlo.Value {
	if c.Int("steps") == 0 {
		return c.Zeros(wide, 0)
	}
	start := c.Scalar("start", bounds).Convert(wide)
	if c.Int("steps") == 1 {
		return start.Reshape(1)
	}
	return evenlySpaced(c, start, c.Scalar("end", bounds).Convert(wide), c.Int("steps"))
}

// evenlySpaced counts each half from its own end, so that both ends are exact.
func evenlySpaced(c *aten.Call, start, end hlo.Value, count int) hlo.Value {
	// As a run-time number, the count is no part of the kernel's structure, so the result can be padded.
	last := c.Derive(indexType(count), func(aten.Args) aten.Arg { return aten.IntArg(count - 1) })
	ahead := c.Iota(last.DType(), []int{count}, 0)
	behind, step := last.Sub(ahead), end.Sub(start).Div(last.Convert(start.DType()))
	return ahead.Lt(behind).Select(start.Add(step.Mul(ahead.Convert(step.DType()))), end.Sub(step.Mul(behind.Convert(step.DType()))))
}

// bandIndices lists the rows and columns of the elements on the diagonals from low to high.
func bandIndices(c *aten.Call, low, high int) hlo.Value {
	rows, columns, dtype := c.Int("row"), c.Int("col"), c.DType(hlo.Int64)
	c.Require(rows >= 0 && columns >= 0 && (dtype == hlo.Int32 || dtype == hlo.Int64), "it needs sizes, and an index dtype")
	low, high = min(max(low, -rows), columns), min(max(high, -rows), columns)
	total := 0
	for row := range rows {
		total += max(min(row+high+1, columns)-max(row+low, 0), 0)
	}
	row := c.Iota(indexType(total+rows+columns), []int{rows}, 0)
	limits := row.Add(high + 1).Min(columns)
	ends := limits.Sub(row.Add(low).Max(0)).Max(0).CumSum(0)
	owners := runOwners(ends, total)
	column := limits.Sub(ends).Gather([]int{0}, owners).Add(c.Iota(row.DType(), []int{total}, 0))
	return hlo.Stack(0, owners, column).Convert(dtype)
}
