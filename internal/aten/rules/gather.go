package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("index_select", func(c *aten.Call) hlo.Value {
		// The CPU has a loop of its own for this dimension, which raises another error.
		kind := fault.Index
		if c.Dim("dim", len(c.View("self").Sizes)) == 1 && (!c.Has("out") || c.View("out").IsContiguous()) {
			kind = fault.Runtime
		}
		x, dim, index := slabsOf(c, kind)
		picked := x.Gather([]int{dim}, index).MoveDim(0, dim)
		if len(c.View("self").Sizes) == 0 {
			return picked.Reshape()
		}
		return picked
	})
	aten.Register("index_add", func(c *aten.Call) hlo.Value {
		rank, kind, scatter := len(c.View("self").Sizes), fault.Index, hlo.Value.Scatter
		// In these cases the CPU calls scatter_add, and so has its error. In the others it rounds after each slice.
		if dim := c.Dim("dim", rank); rank > 1 && (dim == 0 || dim == rank-1) && c.Branch() == 1 && c.View("index").DType == hlo.Int64 {
			kind, scatter = fault.Runtime, scatterWide
		}
		x, dim, index := slabsOf(c, kind)
		updates := slabUpdates(c, c.Tensor("source").Mul(c.Scalar("alpha", x.DType())), x, dim, index)
		return scatter(x, []int{dim}, []hlo.Value{index}, updates, hlo.Value.Add).Reshape(c.View("self").Sizes...)
	}).Branching(func(a aten.Args) int { return aten.BoolArg(a.Get("alpha").AsFloat() == 1).Int })
	aten.Register("index_copy", func(c *aten.Call) hlo.Value {
		c.Require(c.View("index").DType == hlo.Int64, "index must be int64")
		x, dim, index := slabsOf(c, fault.Index)
		updates := slabUpdates(c, c.Tensor("source"), x, dim, index)
		return x.Scatter([]int{dim}, []hlo.Value{index}, updates, hlo.Replace).Reshape(c.View("self").Sizes...)
	})
	aten.Register("index_reduce", func(c *aten.Call) hlo.Value {
		c.Require(c.String("reduce") != "sum", "index_add is for sums")
		x, dim, index := slabsOf(c, fault.Index)
		return reduceInto(c, hlo.Value.Scatter, x, []int{dim}, []hlo.Value{index}, slabUpdates(c, c.Tensor("source"), x, dim, index))
	})
	aten.Register("index_fill", func(c *aten.Call) hlo.Value {
		x, index := atLeast1D(c.Tensor("self")), atLeast1D(c.Tensor("index"))
		c.Require(index.Rank() == 1 && index.DType() == hlo.Int64, "index must be an int64 vector")
		c.Require(len(c.View("value").Sizes) == 0, "value must have no dimensions")
		c.Require(x.DType().IsComplex() || aten.NotComplex(c.Arg("value").DType()), "value cannot be complex")
		c.StridesLike(0, "self")
		dim := c.Dim("dim", x.Rank())
		indices := []hlo.Value{wrappedIndex(c, index, x, dim)}
		return x.Scatter([]int{dim}, indices, c.Scalar("value", x.DType()), hlo.Replace).Reshape(c.View("self").Sizes...)
	})

	aten.Register("take", func(c *aten.Call) hlo.Value {
		flat, index := flatPlaces(c)
		return flat.Gather([]int{0}, index)
	})
	aten.Register("put", func(c *aten.Call) hlo.Value {
		flat, index := flatPlaces(c)
		source := c.Tensor("source").Reshape(index.Dims()...)
		c.StridesLike(0, "self")
		return flat.Scatter([]int{0}, []hlo.Value{index}, source, addOrReplace(c)).Reshape(c.View("self").Sizes...)
	})

	aten.Register("gather", func(c *aten.Call) hlo.Value {
		x := atLeast1D(c.Tensor("self"))
		if index := c.View("index"); index.IsEmpty() {
			c.Dim("dim", x.Rank())
			return c.Zeros(x.DType(), index.Sizes...)
		}
		return x.Gather(x.AllDims(), elementIndices(c, x)...).Reshape(c.View("index").Sizes...)
	})
	aten.Register("scatter", func(c *aten.Call) hlo.Value {
		if !c.Has("reduce") {
			return putElements(c, hlo.Value.Scatter, hlo.Replace)
		}
		combine, known := map[string]func(hlo.Value, hlo.Operand) hlo.Value{"add": hlo.Value.Add, "multiply": hlo.Value.Mul}[c.String("reduce")]
		c.Require(known, "reduce cannot be %q", c.String("reduce"))
		return putElements(c, scatterWide, combine)
	})
	aten.Register("scatter_add", func(c *aten.Call) hlo.Value { return putElements(c, scatterWide, hlo.Value.Add) })
	aten.Register("scatter_reduce", func(c *aten.Call) hlo.Value {
		x := atLeast1D(c.Tensor("self"))
		if scattersNothing(c) {
			scatterReduction(c, x.DType())
			return c.Tensor("self")
		}
		indices := elementIndices(c, x)
		return reduceInto(c, scatterWide, x, x.AllDims(), indices, elementUpdates(c, indices[0]))
	})
}

// flatPlaces reads the arguments of ops that index self as if it had one dimension.
func flatPlaces(c *aten.Call) (flat, index hlo.Value) {
	flat, index = c.Tensor("self").Flatten(), c.Tensor("index")
	c.Require(index.DType() == hlo.Int64, "index must be int64")
	return flat, wrappedIndex(c, index, flat, 0)
}

func addOrReplace(c *aten.Call) func(hlo.Value, hlo.Operand) hlo.Value {
	if c.Bool("accumulate") {
		return hlo.Value.Add
	}
	return hlo.Replace
}

// slabsOf reads the arguments of ops that take whole slices of self along dim.
func slabsOf(c *aten.Call, kind fault.Kind) (x hlo.Value, dim int, index hlo.Value) {
	x, index = atLeast1D(c.Tensor("self")), atLeast1D(c.Tensor("index"))
	c.Require(index.Rank() == 1, "index must be a vector")
	dim = c.Dim("dim", x.Rank())
	return x, dim, checkedIndex(c, index, x, dim, kind)
}

// scatterer is hlo.Value.Scatter or scatterWide.
type scatterer func(x hlo.Value, dims []int, indices []hlo.Value, updates hlo.Value, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value

// scatterWide is Scatter that rounds a narrow float once, rather than after each update.
func scatterWide(x hlo.Value, dims []int, indices []hlo.Value, updates hlo.Value, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	if updates.DType() != x.DType() {
		aten.Reject("%v cannot be scattered into %v", updates.DType(), x.DType())
	}
	return aten.Widened(x).Scatter(dims, indices, aten.Widened(updates), combine).Convert(x.DType())
}

func slabUpdates(c *aten.Call, source, x hlo.Value, dim int, index hlo.Value) hlo.Value {
	source = atLeast1D(source)
	c.Require(slices.Equal(source.Dims(), hlo.With(x.Dims(), dim, index.Dim(0))), "source does not match self and index")
	return source.MoveDim(dim, 0)
}

// elementIndices returns the place in x of each element of index: its own, except along dim.
func elementIndices(c *aten.Call, x hlo.Value) []hlo.Value {
	dim, index := c.Dim("dim", x.Rank()), atLeast1D(c.Tensor("index"))
	c.Require(index.Rank() == x.Rank(), "index and self differ in rank")
	for _, d := range hlo.Others(x.Rank(), dim) {
		c.Require(index.Dim(d) <= x.Dim(d), "index is larger than self in dimension %d", d)
	}
	return indicesAlong(dim, checkedIndex(c, index, x, dim, fault.Runtime))
}

// scattersNothing reports an empty index, whose shape and dtype PyTorch does not check.
func scattersNothing(c *aten.Call) bool {
	self := c.View("self")
	c.Dim("dim", len(self.Sizes))
	c.Require(!c.Has("src") || c.View("src").DType == self.DType, "src and self differ in dtype")
	return c.View("index").IsEmpty()
}

func elementUpdates(c *aten.Call, index hlo.Value) hlo.Value {
	if !c.Has("src") {
		return c.Scalar("value", c.View("self").DType)
	}
	return atLeast1D(c.Tensor("src")).Slice(hlo.Repeat(0, index.Rank()), index.Dims(), hlo.Repeat(1, index.Rank()))
}

func putElements(c *aten.Call, scatter scatterer, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	self := c.Tensor("self")
	if scattersNothing(c) {
		return self
	}
	x := atLeast1D(self)
	indices := elementIndices(c, x)
	return scatter(x, x.AllDims(), indices, elementUpdates(c, indices[0]), combine).Reshape(self.Dims()...)
}

// scatterReduction returns what the reduce argument names. A mean is a sum, which the caller divides.
func scatterReduction(c *aten.Call, dtype hlo.DType) (combine func(hlo.Value, hlo.Operand) hlo.Value, identity hlo.Value) {
	switch c.String("reduce") {
	case "sum", "mean":
		return hlo.Value.Add, c.Builder.Int(dtype, 0)
	case "prod":
		return hlo.Value.Mul, c.Builder.Int(dtype, 1)
	case "amax", "max":
		return hlo.Value.Max, c.Lowest(dtype)
	}
	c.Require(c.String("reduce") == "amin" || c.String("reduce") == "min", "reduce cannot be %q", c.String("reduce"))
	return hlo.Value.Min, c.Greatest(dtype)
}

// reduceInto is Scatter as the reduce and include_self arguments direct. The result has self's size.
func reduceInto(c *aten.Call, scatter scatterer, x hlo.Value, dims []int, indices []hlo.Value, updates hlo.Value) hlo.Value {
	combine, identity := scatterReduction(c, x.DType())
	own := 1
	if !c.Bool("include_self") {
		x, own = x.Scatter(dims, indices, identity, hlo.Replace), 0
	}
	x = scatter(x, dims, indices, updates, combine)
	if c.String("reduce") == "mean" {
		c.Require(aten.NotBool(x.DType()), "bools have no mean")
		counts := c.Zeros(hlo.Int32, hlo.Pick(x.Dims(), dims)...)
		counts = counts.Scatter(counts.AllDims(), indices, counts.Const(1), hlo.Value.Add).Add(own).Max(1)
		divisor := counts.Convert(x.DType()).BroadcastIn(x.Dims(), dims...)
		quotient := x.Div(divisor)
		if x.DType().IsSigned() {
			quotient = x.Rem(divisor).Lt(0).Select(quotient.Sub(1), quotient)
		}
		x = quotient
	}
	return x.Reshape(c.View("self").Sizes...)
}
