package aten

import (
	"math"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Derive returns a run-time scalar that is computed on the host, from each call's own arguments.
func (c *Call) Derive(dtype hlo.DType, compute func(Args) Arg) hlo.Value {
	if dtype.IsComplex() {
		imaginary := c.Derive(dtype.Real(), func(a Args) Arg { return FloatArg(compute(a).Imag) })
		return c.Derive(dtype.Real(), compute).Complex(imaginary)
	}
	carrier := dtype
	switch {
	case dtype.IsFloat():
		carrier = OpMathType(dtype)
	case dtype.Size() < 4:
		carrier = hlo.Int32
	}
	c.template.numbers = append(c.template.numbers, func(a Args) uint64 {
		switch number := compute(a); {
		case carrier == hlo.Float32:
			return uint64(math.Float32bits(float32(number.AsFloat())))
		case carrier == hlo.Float64:
			return math.Float64bits(number.AsFloat())
		case dtype == hlo.Bool:
			return uint64(BoolArg(number.AsFloat() != 0 || number.Imag != 0).Int)
		default:
			return uint64(number.AsInt())
		}
	})
	return c.Input(kernel.Number, hlo.Type{DType: carrier}).Convert(dtype)
}

// Scalar returns a number argument as a run-time scalar. A value that overflows dtype is refused.
// A tensor in its place is converted.
func (c *Call) Scalar(name string, dtype hlo.DType) hlo.Value {
	return c.ScalarAt(c.Position(name), dtype)
}

// ScalarAt is Scalar by position.
func (c *Call) ScalarAt(position int, dtype hlo.DType) hlo.Value {
	if c.args.At(position).IsNumber() {
		c.EachCall("a number overflows the dtype", func(a Args) bool { return a.At(position).fits(dtype) })
	}
	return c.ConvertedAt(position, dtype)
}

// EachCall refuses every call whose varying arguments fail a test.
func (c *Call) EachCall(reason string, passes func(Args) bool) {
	c.template.guards = append(c.template.guards, guard{passes, &Refusal{Reason: reason, Invalid: true}})
}

// RandomKey returns a key that each call draws anew from its generator.
func (c *Call) RandomKey() hlo.Value {
	c.template.numbers = append(c.template.numbers, nil)
	return c.Input(kernel.RandomKey, kernel.KeyType)
}

// fits reports whether PyTorch converts the number to dtype without an overflow error.
func (a *Arg) fits(dtype hlo.DType) bool {
	value, limit := a.AsFloat(), math.Ldexp(1, 8*dtype.Size())
	switch {
	case dtype == hlo.Bool:
		return true
	case a.Imag != 0 && !dtype.IsComplex():
		return false
	case dtype.IsInexact():
		return !(math.Abs(value) > dtype.Real().LargestFloat()) || math.IsInf(value, 0)
	case a.Kind == Int && dtype.IsUnsigned():
		return math.Abs(value) < limit
	case dtype.IsUnsigned():
		return value >= 0 && value <= limit-1
	}
	return value >= -limit/2 && value <= limit/2-1
}
