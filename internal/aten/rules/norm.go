package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// Variances and norms. A square leaves the range of its dtype long before these do. PyTorch gets by with float64 or
// with denormals, and here the terms are scaled.
func init() {
	aten.Register("var", func(c *aten.Call) hlo.Value { return spreadOf(c).variance() })
	aten.Register("std", func(c *aten.Call) hlo.Value { return spreadOf(c).deviation() })
	aten.RegisterN("var_mean", func(c *aten.Call) []hlo.Value {
		s := spreadOf(c)
		return allNarrowed(c, s.variance(), s.mean)
	})
	aten.RegisterN("std_mean", func(c *aten.Call) []hlo.Value {
		s := spreadOf(c)
		return allNarrowed(c, s.deviation(), s.mean)
	})

	aten.Register("linalg_vector_norm _foreach_norm", func(c *aten.Call) hlo.Value { return vectorNorm(c, c.Float("ord")) }).Fixed("ord")
	aten.Register("norm", func(c *aten.Call) hlo.Value {
		if !c.Has("p") {
			return vectorNorm(c, 2)
		}
		return vectorNorm(c, c.Float("p"))
	}).Fixed("p")
	aten.Register("renorm", func(c *aten.Call) hlo.Value {
		x, order := c.OpMath("self"), c.Float("p")
		c.Require(order > 0 && c.Arg("p").Kind != aten.Complex && x.Rank() > 1, "it needs a positive order and two dimensions")
		c.EachCall("maxnorm is negative", func(a aten.Args) bool { return a.Get("maxnorm").AsFloat() >= 0 })
		norm := reduction{x.Abs(), hlo.Others(x.Rank(), c.Dim("dim", x.Rank())), true}.norm(order)
		limit := c.Scalar("maxnorm", norm.DType())
		factor := norm.Gt(limit).Select(limit.Div(norm.Add(1e-7)), 1)
		return x.Mul(aten.Widened(factor.Convert(c.NarrowDType)))
	}).Fixed("p")
}

// squaringScale returns the power of two by which to multiply numbers of at most the given magnitude, so that the
// sum of their squares stays well within the range. It is one for all but the outer two thirds of the exponents.
func squaringScale(magnitude hlo.Value) hlo.Value {
	_, bias := exponentField(magnitude.DType())
	third := math.Ldexp(1, bias/3)
	// A TPU's float64 has the range of a float32, so there the bounds are zero and infinity, and are never passed.
	return magnitude.Lt(1/third).Select(third*third, magnitude.Gt(third).Select(1/(third*third), magnitude.Const(1)))
}

// timesReal spares a complex x the products with zero, which would turn an infinity into NaN.
func timesReal(x, factor hlo.Value) hlo.Value {
	if x.DType().IsComplex() {
		return x.Real().Mul(factor).Complex(x.Imag().Mul(factor))
	}
	return x.Mul(factor)
}

func squaredMagnitude(x hlo.Value) hlo.Value { return x.Mul(x.Conj()).Real() }

// spread holds a mean, and the variance of the same numbers times scale.
type spread struct{ mean, scaledVariance, scale hlo.Value }

func (s spread) variance() hlo.Value  { return s.scaledVariance.Div(s.scale).Div(s.scale) }
func (s spread) deviation() hlo.Value { return s.scaledVariance.Sqrt().Div(s.scale) }

func spreadOf(c *aten.Call) spread {
	r := reductionOf(c, c.OpMath("self"))
	return r.spread(c.Derive(r.x.DType().Real(), func(a aten.Args) aten.Arg { return *orElse(a.Get("correction"), &oneArg) }))
}

func (r reduction) spread(correction hlo.Operand) spread {
	// The mean is rounded, which matters if the numbers lie close together. Their differences from the first are exact
	// just then. They are taken of halves, which cannot overflow.
	half := r.x.Real().Const(0.5)
	halves := timesReal(r.x, half)
	first := halves
	for _, dim := range r.dims {
		first = first.Narrow(dim, 0, min(first.Dim(dim), 1))
	}
	offsets := halves.Sub(first)
	scale := squaringScale(offsets.Abs().Amax(r.dims...))
	offsets = timesReal(offsets, scale.Unsqueeze(r.dims...))
	squares := squaredMagnitude(offsets.Sub(offsets.Mean(r.dims...).Unsqueeze(r.dims...))).Sum(r.dims...)
	freedom := r.x.Size(r.dims...).Convert(squares.DType()).Sub(correction).Max(0)

	meanScale := squaringScale(r.x.Abs().Amax(r.dims...))
	mean := timesReal(timesReal(r.x, meanScale.Unsqueeze(r.dims...)).Mean(r.dims...), reciprocal(meanScale))
	return spread{r.shaped(mean), r.shaped(squares.Div(freedom)), r.shaped(scale.Mul(half))}
}

func vectorNorm(c *aten.Call, order float64) hlo.Value {
	x := c.OpMath("self")
	c.Require(c.ArgAt(1).Kind != aten.Complex, "the order must be real")
	if c.Has("dtype") {
		dtype := c.DType(c.NarrowDType)
		c.Require(aten.PromoteTypes(dtype, c.NarrowDType) == dtype && aten.Category(dtype) == aten.Category(c.NarrowDType), "dtype would narrow the input")
		c.NarrowDType, x = dtype, x.Convert(aten.OpMathType(dtype))
	}
	r := reductionOf(c, x.Abs())
	c.Require(!r.isOverNothing() || order >= 0 && !math.IsInf(order, 1), "this norm needs at least one element")
	return r.norm(order)
}

// norm reduces magnitudes to their norm of the given order.
func (r reduction) norm(order float64) hlo.Value {
	switch {
	case order == 0:
		return r.shaped(r.x.IsNonZero().Convert(indexType(r.x.Type().Elements())).Sum(r.dims...).Convert(r.x.DType()))
	case order == 1 || r.isOverNothing() || hlo.Product(hlo.Pick(r.x.Dims(), r.dims)) == 1:
		return r.shaped(r.x.Sum(r.dims...))
	case order == 2:
		scale := squaringScale(r.x.Amax(r.dims...))
		return r.shaped(r.x.Mul(scale.Unsqueeze(r.dims...)).Square().Sum(r.dims...).Sqrt().Div(scale))
	case math.IsInf(order, 1):
		return r.shaped(greatest(r.x, r.dims...))
	case math.IsInf(order, -1):
		return r.shaped(least(r.x, r.dims...))
	case math.Abs(order) <= 1:
		return r.shaped(r.x.Pow(order).Sum(r.dims...).Pow(1 / order))
	}
	// In units of the element with the greatest power, every power is at most one.
	unit := r.x.Amax(r.dims...)
	if order < 0 {
		unit = r.x.Amin(r.dims...)
	}
	unit = unit.IsFinite().And(unit.Ne(0)).Select(unit, 1)
	return r.shaped(r.x.Div(unit.Unsqueeze(r.dims...)).Pow(order).Sum(r.dims...).Pow(1 / order).Mul(unit))
}
