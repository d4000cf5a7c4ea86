package aten

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// Promotion says how a pointwise op finds its dtype.
type Promotion struct {
	// Accepts tests the operands' common dtype.
	Accepts func(hlo.DType) bool
	// ToFloat turns a common dtype that is bool or integer into the default float.
	ToFloat bool
	// Exact keeps narrow floats narrow, for ops that compare or choose and so never round.
	Exact bool
	// WideScalar leaves a last operand that has no dimensions unrounded, as PyTorch does with a factor or a divisor.
	WideScalar bool
}

// WithWideScalar returns the promotion with WideScalar set.
func (p Promotion) WithWideScalar() Promotion {
	p.WideScalar = true
	return p
}

func anyDType(hlo.DType) bool { return true }

// NotBool accepts every dtype but Bool.
func NotBool(d hlo.DType) bool { return d != hlo.Bool }

// NotComplex accepts every dtype but the complex ones.
func NotComplex(d hlo.DType) bool { return !d.IsComplex() }

// The promotions that most ops use. Those that start with On take only some dtypes, those that start
// with To turn bools and integers into floats, and those that start with Exact widen nothing.
var (
	OnAll       = Promotion{Accepts: anyDType}
	OnNumbers   = Promotion{Accepts: NotBool}
	OnReals     = Promotion{Accepts: func(d hlo.DType) bool { return d.IsInteger() || d.IsFloat() }}
	OnOrdered   = Promotion{Accepts: NotComplex}
	OnBits      = Promotion{Accepts: func(d hlo.DType) bool { return !d.IsInexact() }}
	OnIntegers  = Promotion{Accepts: hlo.DType.IsInteger}
	OnFloats    = Promotion{Accepts: hlo.DType.IsFloat}
	OnInexact   = Promotion{Accepts: hlo.DType.IsInexact}
	ToFloat     = Promotion{Accepts: anyDType, ToFloat: true}
	ToRealFloat = Promotion{Accepts: NotComplex, ToFloat: true}
	ExactAll    = Promotion{Accepts: anyDType, Exact: true}
	ExactReal   = Promotion{Accepts: NotComplex, Exact: true}
)

// Promote returns the arguments at the given positions in the dtype that a pointwise op computes
// in, after rounding to their common dtype. The result is rounded back to that, and follows their strides.
func (c *Call) Promote(p Promotion, positions ...int) []hlo.Value {
	args := make([]*Arg, len(positions))
	for i, position := range positions {
		args[i] = c.args.At(position)
		c.Follow(&args[i].View)
	}
	common := ResultType(c.DefaultDType(), args...)
	if p.ToFloat && !common.IsInexact() {
		common = c.DefaultDType()
	}
	c.Require(p.Accepts(common) && (p.Exact || !common.IsFloat8()), "it is not defined on %v", common)
	compute := common
	if !p.Exact {
		c.NarrowDType, compute = common, OpMathType(common)
	}
	values := make([]hlo.Value, len(positions))
	for i, position := range positions {
		if p.WideScalar && i == len(positions)-1 && len(args[i].View.Sizes) == 0 {
			values[i] = c.ConvertedAt(position, compute)
		} else {
			values[i] = c.ConvertedAt(position, common).Convert(compute)
		}
	}
	return values
}

// Rounded rounds an intermediate value to the operands' dtype, where PyTorch's kernel does.
func (c *Call) Rounded(x hlo.Value) hlo.Value { return Widened(c.Narrowed(x)) }

// Follow adds an operand to those that decide a pointwise result's strides.
func (c *Call) Follow(v *tensor.View) { c.pointwise = append(c.pointwise, v) }

// Unfollow forgets the operands that Promote and Follow have added. It is for a result that is not
// pointwise after all, such as a loss that is summed.
func (c *Call) Unfollow() { c.pointwise = nil }

// Pointwise registers an op whose first arity arguments are promoted together, with its _foreach_ forms.
func Pointwise(names string, arity int, p Promotion, build func(c *Call, x []hlo.Value) hlo.Value) *Rule {
	return Register(names, func(c *Call) hlo.Value { return build(c, c.Promote(p, hlo.Range(0, arity)...)) }).Foreach()
}

// Unary registers a pointwise op of one tensor by its formula.
func Unary(names string, p Promotion, formula func(x hlo.Value) hlo.Value) *Rule {
	return Pointwise(names, 1, p, func(_ *Call, x []hlo.Value) hlo.Value { return formula(x[0]) })
}

// Binary registers a pointwise op of two operands. Its formula is a method such as hlo.Value.Mul, or a
// function of two Values.
func Binary[Right any](names string, p Promotion, formula func(x hlo.Value, y Right) hlo.Value) *Rule {
	return Pointwise(names, 2, p, func(_ *Call, x []hlo.Value) hlo.Value { return formula(x[0], any(x[1]).(Right)) })
}
