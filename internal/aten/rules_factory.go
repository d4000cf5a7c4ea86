package aten

import (
	"math"

	"torchtpu-go/internal/hlo"
)

// PyTorch builds zeros, full, clone, .to and their like from empty, fill_ and copy_.
func init() {
	rule("fill", func(c *Call) hlo.Value {
		c.Require(len(c.View("value").Sizes) == 0, "value must have no dimensions")
		return filled(c, c.Scalar("value", c.View("self").DType))
	})
	rule("zero", func(c *Call) hlo.Value { return filled(c, c.Zeros(c.View("self").DType)) }).Foreach()
	rule("copy", func(c *Call) hlo.Value {
		self := c.View("self")
		c.StridesLike(0, "self")
		return c.loadAs(Place{1, -1}, self.DType).BroadcastTo(self.Sizes)
	}).Foreach()

	rule("arange", func(c *Call) hlo.Value {
		dtype := hlo.Int64
		for _, name := range []string{"start", "end", "step"} {
			if c.args.Get(name).Kind == Float {
				dtype = c.DefaultDType()
			}
		}
		dtype = c.DType(dtype)
		c.Require(c.Branch() >= 0 && onReals.accepts(dtype), "the range is not valid for %v", dtype)
		wide := hlo.Int64
		if dtype.IsFloat() {
			wide = hlo.Float64
		}
		start := c.Derive(wide, func(a Args) Arg { return *orElse(a.Get("start"), &zeroArg) })
		step := c.Derive(wide, func(a Args) Arg { return *orElse(a.Get("step"), &oneArg) })
		return c.Iota(hlo.Int64, []int{c.Branch()}, 0).Convert(wide).Mul(step).Add(start).Convert(dtype)
	}).Branching(rangeLength)
}

var zeroArg, oneArg = IntArg(0), IntArg(1)

func orElse(arg, fallback *Arg) *Arg {
	if arg.Kind == None {
		return fallback
	}
	return arg
}

func filled(c *Call, value hlo.Value) hlo.Value {
	c.writesRepeats = true
	c.StridesLike(0, "self")
	return value.BroadcastTo(c.View("self").Sizes)
}

// rangeLength returns the length of an arange, or -1 if PyTorch refuses its bounds.
func rangeLength(a Args) int {
	start, end, step := orElse(a.Get("start"), &zeroArg), a.Get("end"), orElse(a.Get("step"), &oneArg)
	steps := (end.AsFloat() - start.AsFloat()) / step.AsFloat()
	if start.Kind == Int && end.Kind == Int {
		steps = float64(end.Int-start.Int) / step.AsFloat()
	}
	if !(steps >= 0 && steps < math.MaxInt64) {
		return -1
	}
	return int(math.Ceil(steps))
}
