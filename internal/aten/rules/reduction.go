package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("sum", func(c *aten.Call) hlo.Value {
		r := reductionOf(c, accumulated(c))
		return r.shaped(r.x.Sum(r.dims...))
	})
	aten.Register("prod", func(c *aten.Call) hlo.Value {
		r := reductionOf(c, accumulated(c))
		return r.shaped(r.x.Prod(r.dims...))
	})
	aten.Register("mean", func(c *aten.Call) hlo.Value {
		c.Require(c.Has("dtype") || c.View("self").DType.IsInexact(), "it needs floats")
		r := reductionOf(c, accumulated(c))
		c.Require(r.x.DType().IsInexact(), "it needs floats")
		return r.shaped(r.x.Mean(r.dims...))
	})
	aten.Register("nansum", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		c.Require(aten.NotComplex(x.DType()), "it takes no complex numbers")
		r := reductionOf(c, accumulatedFrom(c, x.IsNaN().Select(0, x)))
		return r.shaped(r.x.Sum(r.dims...))
	})
	aten.Register("trace", func(c *aten.Call) hlo.Value {
		x := accumulated(c)
		c.Require(x.Rank() == 2 && aten.NotBool(c.View("self").DType), "it needs a matrix of numbers")
		return x.Iota(0).Eq(x.Iota(1)).Select(x, 0).Sum(0, 1)
	})
	aten.Register("count_nonzero", func(c *aten.Call) hlo.Value {
		r := reductionOf(c, c.Tensor("self").Ne(0))
		return r.x.Convert(indexType(r.x.Type().Elements())).Sum(r.dims...).Convert(hlo.Int64)
	})
	aten.Register("hash_tensor", func(c *aten.Call) hlo.Value {
		c.Require(c.Int("mode") == 0, "the only mode is xor")
		r, wide := nonEmptyReduction(c), hlo.Int64
		if r.x.DType().IsFloat() {
			wide = hlo.Float64
		}
		bits := r.x.Convert(wide).Bitcast(hlo.Uint64)
		return r.shaped(hlo.Reduce([]hlo.Value{bits}, []hlo.Value{bits.Const(0)}, r.dims, hlo.Binary(hlo.Value.Xor))[0])
	})

	aten.Register("any", func(c *aten.Call) hlo.Value { return truthOf(c, hlo.Value.Any) })
	aten.Register("all", func(c *aten.Call) hlo.Value { return truthOf(c, hlo.Value.All) })

	for name, extreme := range map[string]reducer{"max": hlo.Value.Amax, "min": hlo.Value.Amin} {
		aten.Register("a"+name, func(c *aten.Call) hlo.Value {
			r := nonEmptyReduction(c)
			return r.shaped(extreme(r.x, r.dims...))
		})
		aten.Register("arg"+name, func(c *aten.Call) hlo.Value {
			r := nonEmptyReduction(c)
			c.Require(r.x.DType() != hlo.Bool, "it takes no bools")
			return r.shaped(r.firstPosition(extreme(r.x, r.dims...)))
		})
		aten.RegisterN(name, func(c *aten.Call) []hlo.Value {
			r := nonEmptyReduction(c)
			best := extreme(r.x, r.dims...)
			if !c.Has("dim") {
				return []hlo.Value{best}
			}
			return []hlo.Value{r.shaped(best), r.shaped(r.firstPosition(best))}
		})
	}
	aten.RegisterN("aminmax _aminmax", func(c *aten.Call) []hlo.Value {
		r := nonEmptyReduction(c)
		return []hlo.Value{r.shaped(r.x.Amin(r.dims...)), r.shaped(r.x.Amax(r.dims...))}
	})

	aten.Register("var", func(c *aten.Call) hlo.Value {
		variance, _ := moments(c)
		return variance
	})
	aten.Register("std", func(c *aten.Call) hlo.Value {
		variance, _ := moments(c)
		return variance.Sqrt()
	})
	aten.RegisterN("var_mean", func(c *aten.Call) []hlo.Value {
		variance, mean := moments(c)
		return []hlo.Value{c.Narrowed(variance), c.Narrowed(mean)}
	})
	aten.RegisterN("std_mean", func(c *aten.Call) []hlo.Value {
		variance, mean := moments(c)
		return []hlo.Value{c.Narrowed(variance.Sqrt()), c.Narrowed(mean)}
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

type reducer func(x hlo.Value, dims ...int) hlo.Value

// reduction is a tensor with the usual dim and keepdim arguments.
type reduction struct {
	x       hlo.Value
	dims    []int
	keepdim bool
}

// reductionOf reads dim and keepdim. No dim, or an empty list, means every dimension.
func reductionOf(c *aten.Call, x hlo.Value) reduction {
	dims := c.Dims("dim", x.Rank())
	c.Require(len(dims) == 0 || x.Rank() <= 64, "it takes at most 64 dimensions")
	if len(dims) == 0 {
		dims = x.AllDims()
	}
	slices.Sort(dims)
	return reduction{x, dims, c.Bool("keepdim")}
}

// nonEmptyReduction is for ops that have no answer for no elements.
func nonEmptyReduction(c *aten.Call) reduction {
	r := reductionOf(c, c.Tensor("self"))
	c.Require(!r.isOverNothing() && aten.NotComplex(r.x.DType()), "it needs at least one real number")
	return r
}

func (r reduction) isOverNothing() bool { return slices.Contains(hlo.Pick(r.x.Dims(), r.dims), 0) }

// shaped restores the reduced dimensions of a result, if the call keeps them.
func (r reduction) shaped(result hlo.Value) hlo.Value {
	if r.keepdim {
		return result.Unsqueeze(r.dims...)
	}
	return result
}

// firstPosition returns where best first occurs among the reduced elements. NaN matches NaN.
func (r reduction) firstPosition(best hlo.Value) hlo.Value {
	b, dtype := r.x.Builder(), indexType(r.x.Type().Elements())
	positions := b.Positions(dtype, hlo.Pick(r.x.Dims(), r.dims)).BroadcastIn(r.x.Dims(), r.dims...)
	matches := r.x.Eq(best.Unsqueeze(r.dims...)).Or(r.x.IsNaN())
	return matches.Select(positions, b.Greatest(dtype)).Amin(r.dims...).Convert(hlo.Int64)
}

// accumulated returns self in the dtype in which it is summed. Integers and bools give Int64.
func accumulated(c *aten.Call) hlo.Value { return accumulatedFrom(c, c.Tensor("self")) }

func accumulatedFrom(c *aten.Call, x hlo.Value) hlo.Value {
	dtype := x.DType()
	if !dtype.IsInexact() {
		dtype = hlo.Int64
	}
	c.NarrowDType = c.DType(dtype)
	return aten.Widened(x.Convert(c.NarrowDType))
}

// truthOf is any or all. For them an empty list of dimensions reduces none, and uint8 stays uint8.
func truthOf(c *aten.Call, reduce reducer) hlo.Value {
	x := c.Tensor("self")
	r := reductionOf(c, x.Ne(0))
	if c.Arg("dim").Kind == aten.Ints && len(c.Ints("dim")) == 0 {
		r.dims = nil
	}
	result := r.shaped(reduce(r.x, r.dims...))
	if c.DType(x.DType()) == hlo.Uint8 {
		return result.Convert(hlo.Uint8)
	}
	return result
}

func squaredMagnitude(x hlo.Value) hlo.Value { return x.Mul(x.Conj()).Real() }

func moments(c *aten.Call) (variance, mean hlo.Value) {
	r := reductionOf(c, c.OpMath("self"))
	dtype := r.x.DType().Real()
	correction := c.Derive(dtype, func(a aten.Args) aten.Arg { return *orElse(a.Get("correction"), &oneArg) })
	mean = r.x.Mean(r.dims...)
	squares := squaredMagnitude(r.x.Sub(mean.Unsqueeze(r.dims...))).Sum(r.dims...)
	return r.shaped(squares.Div(r.x.Size(r.dims...).Convert(dtype).Sub(correction).Max(0))), r.shaped(mean)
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
		return r.shaped(r.x.Ne(0).Convert(r.x.DType()).Sum(r.dims...))
	// The power of a lone element could overflow, though its norm cannot.
	case order == 1 || hlo.Product(hlo.Pick(r.x.Dims(), r.dims)) == 1:
		return r.shaped(r.x.Sum(r.dims...))
	case order == 2:
		return r.shaped(r.x.Square().Sum(r.dims...).Sqrt())
	case math.IsInf(order, 1):
		return r.shaped(r.x.Amax(r.dims...))
	case math.IsInf(order, -1):
		return r.shaped(r.x.Amin(r.dims...))
	}
	return r.shaped(r.x.Pow(order).Sum(r.dims...).Pow(1 / order))
}
