package aten

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	rule("index_select", func(c *Call) hlo.Value {
		x, dim, index := slabsOf(c, fault.Index)
		picked := x.Gather([]int{dim}, index).MoveDim(0, dim)
		if len(c.View("self").Sizes) == 0 {
			return picked.Reshape()
		}
		return picked
	})
	rule("index_add", func(c *Call) hlo.Value {
		return putSlabs(c, c.Tensor("source").Mul(c.Scalar("alpha", c.View("self").DType)), hlo.Value.Add)
	})
	rule("index_copy", func(c *Call) hlo.Value {
		c.Require(c.View("index").DType == hlo.Int64, "index must be int64")
		return putSlabs(c, c.Tensor("source"), hlo.Replace)
	})

	rule("gather", func(c *Call) hlo.Value {
		x := atLeast1D(c.Tensor("self"))
		if index := c.View("index"); index.IsEmpty() {
			c.Dim("dim", x.Rank())
			return c.Zeros(x.DType(), index.Sizes...)
		}
		return x.Gather(x.AllDims(), elementIndices(c, x)...).Reshape(c.View("index").Sizes...)
	})
	rule("scatter", func(c *Call) hlo.Value {
		combine, known := map[string]func(hlo.Value, hlo.Operand) hlo.Value{
			"": hlo.Replace, "add": hlo.Value.Add, "multiply": hlo.Value.Mul,
		}[c.String("reduce")]
		c.Require(known, "reduce cannot be %q", c.String("reduce"))
		return putElements(c, combine)
	})
	rule("scatter_add", func(c *Call) hlo.Value { return putElements(c, hlo.Value.Add) })
}

func atLeast1D(x hlo.Value) hlo.Value {
	if x.Rank() == 0 {
		return x.Reshape(1)
	}
	return x
}

// checkedIndex returns an index along dim of x in its narrowest type. One out of range raises at the
// next read.
func checkedIndex(c *Call, index, x hlo.Value, dim int, kind fault.Kind) hlo.Value {
	c.Require(index.DType() == hlo.Int64 || index.DType() == hlo.Int32, "an index cannot be %v", index.DType())
	c.Require(x.Dim(dim) > 0 || index.IsEmpty(), "dimension %d is empty", dim)
	outside := index.Lt(0).Or(index.Ge(x.Size(dim).Convert(index.DType())))
	c.Fail(outside, kind, fmt.Sprintf("an index is out of bounds for dimension %d with size %d", dim, x.Dim(dim)))
	// A write at a bad index must go nowhere, whatever narrowing would make of it.
	return outside.Select(-1, index).Convert(indexType(x.Dim(dim)))
}

// slabsOf reads the arguments of ops that take whole slices of self along dim.
func slabsOf(c *Call, kind fault.Kind) (x hlo.Value, dim int, index hlo.Value) {
	x, index = atLeast1D(c.Tensor("self")), atLeast1D(c.Tensor("index"))
	c.Require(index.Rank() == 1, "index must be a vector")
	dim = c.Dim("dim", x.Rank())
	return x, dim, checkedIndex(c, index, x, dim, kind)
}

func putSlabs(c *Call, source hlo.Value, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	x, dim, index := slabsOf(c, fault.Index)
	source = atLeast1D(source)
	c.Require(slices.Equal(source.Dims(), hlo.With(x.Dims(), dim, index.Dim(0))), "source does not match self and index")
	return x.Scatter([]int{dim}, []hlo.Value{index}, source.MoveDim(dim, 0), combine).Reshape(c.View("self").Sizes...)
}

// elementIndices returns the place in x of each element of index: its own, except along dim.
func elementIndices(c *Call, x hlo.Value) []hlo.Value {
	dim, index := c.Dim("dim", x.Rank()), atLeast1D(c.Tensor("index"))
	c.Require(index.Rank() == x.Rank(), "index and self differ in rank")
	index = checkedIndex(c, index, x, dim, fault.Runtime)
	indices := make([]hlo.Value, x.Rank())
	for d := range indices {
		c.Require(d == dim || index.Dim(d) <= x.Dim(d), "index is larger than self in dimension %d", d)
		indices[d] = c.Iota(index.DType(), index.Dims(), d)
	}
	indices[dim] = index
	return indices
}

func putElements(c *Call, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	self := c.Tensor("self")
	if c.Dim("dim", self.Rank()); c.View("index").IsEmpty() {
		return self
	}
	x := atLeast1D(self)
	indices := elementIndices(c, x)
	var updates hlo.Value
	if c.Has("src") {
		updates = atLeast1D(c.Tensor("src")).Slice(hlo.Repeat(0, x.Rank()), indices[0].Dims(), hlo.Repeat(1, x.Rank()))
	} else {
		updates = c.Scalar("value", x.DType())
	}
	return x.Scatter(x.AllDims(), indices, updates, combine).Reshape(self.Dims()...)
}
