package rules

import (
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
		r := reductionOf(c, c.Tensor("self").IsNonZero())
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

	for name, reduce := range map[string]reducer{"max": greatest, "min": least} {
		aten.Register("a"+name, func(c *aten.Call) hlo.Value {
			r := nonEmptyReduction(c)
			return r.shaped(reduce(r.x, r.dims...))
		})
		aten.Register("arg"+name, func(c *aten.Call) hlo.Value {
			r := nonEmptyReduction(c)
			c.Require(r.x.DType() != hlo.Bool, "it takes no bools")
			return r.shaped(r.firstPosition(reduce(r.x, r.dims...)))
		})
		aten.RegisterN(name, func(c *aten.Call) []hlo.Value {
			r := nonEmptyReduction(c)
			best := reduce(r.x, r.dims...)
			if !c.Has("dim") {
				return []hlo.Value{best}
			}
			return []hlo.Value{r.shaped(best), r.shaped(r.firstPosition(best))}
		})
	}
	aten.RegisterN("aminmax _aminmax", func(c *aten.Call) []hlo.Value {
		r := nonEmptyReduction(c)
		return []hlo.Value{r.shaped(least(r.x, r.dims...)), r.shaped(greatest(r.x, r.dims...))}
	})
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
	matches := isEqual(r.x, best.Unsqueeze(r.dims...)).Or(r.x.IsNaN())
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
	r := reductionOf(c, x.IsNonZero())
	if c.Arg("dim").Kind == aten.Ints && len(c.Ints("dim")) == 0 {
		r.dims = nil
	}
	result := r.shaped(reduce(r.x, r.dims...))
	if c.DType(x.DType()) == hlo.Uint8 {
		return result.Convert(hlo.Uint8)
	}
	return result
}
