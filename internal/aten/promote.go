package aten

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// promotion says how a pointwise op finds its dtype.
type promotion struct {
	// accepts tests the operands' common dtype.
	accepts func(hlo.DType) bool
	// toFloat turns a common dtype that is bool or integer into the default float.
	toFloat bool
	// exact keeps narrow floats narrow, for ops that compare or choose and so never round.
	exact bool
}

func anyDType(hlo.DType) bool     { return true }
func notBool(d hlo.DType) bool    { return d != hlo.Bool }
func notComplex(d hlo.DType) bool { return !d.IsComplex() }

var (
	onAll       = promotion{accepts: anyDType}
	onNumbers   = promotion{accepts: notBool}
	onReals     = promotion{accepts: func(d hlo.DType) bool { return d.IsInteger() || d.IsFloat() }}
	onOrdered   = promotion{accepts: notComplex}
	onBits      = promotion{accepts: func(d hlo.DType) bool { return !d.IsInexact() }}
	onIntegers  = promotion{accepts: hlo.DType.IsInteger}
	onFloats    = promotion{accepts: hlo.DType.IsFloat}
	onInexact   = promotion{accepts: hlo.DType.IsInexact}
	toFloat     = promotion{accepts: anyDType, toFloat: true}
	toRealFloat = promotion{accepts: notComplex, toFloat: true}
	exactAll    = promotion{accepts: anyDType, exact: true}
	exactReal   = promotion{accepts: notComplex, exact: true}
)

// Promote returns the arguments at the given positions in the dtype that a pointwise op computes
// in. The result is rounded back to their common dtype, and follows their strides.
func (c *Call) Promote(p promotion, positions ...int) []hlo.Value {
	args := make([]*Arg, len(positions))
	for i, position := range positions {
		args[i] = c.args.At(position)
		c.follow(&args[i].View)
	}
	common := resultType(c.DefaultDType(), args...)
	if p.toFloat && !common.IsInexact() {
		common = c.DefaultDType()
	}
	c.Require(p.accepts(common) && (p.exact || !common.IsFloat8()), "it is not defined on %v", common)
	compute := common
	if !p.exact {
		c.narrow, compute = common, opMath(common)
	}
	values := make([]hlo.Value, len(positions))
	for i, position := range positions {
		// A scalar keeps the precision of the computation. Other operands are rounded to the common dtype.
		if len(args[i].View.Sizes) == 0 {
			values[i] = c.loadAs(Place{position, -1}, compute)
		} else {
			values[i] = c.loadAs(Place{position, -1}, common).Convert(compute)
		}
	}
	return values
}

// Rounded rounds an intermediate value to the operands' dtype, where PyTorch's kernel does.
func (c *Call) Rounded(x hlo.Value) hlo.Value { return widened(c.Narrowed(x)) }

// follow adds an operand to those that decide a pointwise result's strides.
func (c *Call) follow(v *tensor.View) { c.pointwise = append(c.pointwise, v) }

// pointwise registers an op whose first arity arguments are promoted together.
func pointwise(names string, arity int, p promotion, build func(c *Call, x []hlo.Value) hlo.Value) *Rule {
	return rule(names, func(c *Call) hlo.Value { return build(c, c.Promote(p, hlo.Range(0, arity)...)) }).Foreach()
}

func unaryOp(names string, p promotion, formula func(x hlo.Value) hlo.Value) *Rule {
	return pointwise(names, 1, p, func(_ *Call, x []hlo.Value) hlo.Value { return formula(x[0]) })
}

// binaryOp takes a method such as hlo.Value.Mul, or a function of two Values.
func binaryOp[Right any](names string, p promotion, formula func(x hlo.Value, y Right) hlo.Value) *Rule {
	return pointwise(names, 2, p, func(_ *Call, x []hlo.Value) hlo.Value { return formula(x[0], any(x[1]).(Right)) })
}
