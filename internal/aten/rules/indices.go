package rules

import (
	"fmt"
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// indexType returns the narrowest type that can index size elements. A TPU emulates 64 bits.
func indexType(size int) hlo.DType {
	if size > math.MaxInt32 {
		return hlo.Int64
	}
	return hlo.Int32
}

// checkedIndex returns an index along dim of x in its narrowest type. One out of range raises at the
// next read.
func checkedIndex(c *aten.Call, index, x hlo.Value, dim int, kind fault.Kind) hlo.Value {
	c.Require(index.DType() == hlo.Int64 || index.DType() == hlo.Int32, "an index cannot be %v", index.DType())
	c.Require(x.Dim(dim) > 0 || index.IsEmpty(), "dimension %d is empty", dim)
	outside := index.Lt(0).Or(index.Ge(x.Size(dim).Convert(index.DType())))
	c.Fail(outside, kind, fmt.Sprintf("an index is out of bounds for dimension %d with size %d", dim, x.Dim(dim)))
	// A write at a bad index must go nowhere, whatever narrowing would make of it.
	return outside.Select(-1, index).Convert(indexType(x.Dim(dim)))
}

// wrappedIndex is checkedIndex for ops that count negative indices from the end.
func wrappedIndex(c *aten.Call, index, x hlo.Value, dim int) hlo.Value {
	if x.IsEmpty() && x.Dim(dim) > 0 {
		// PyTorch checks such an index as it moves each element, and there are none.
		return index.Full(0).Convert(indexType(x.Dim(dim)))
	}
	wrapped := index.Lt(0).Select(index.Add(x.Size(dim).Convert(index.DType())), index)
	return checkedIndex(c, wrapped, x, dim, fault.Index)
}

func indicesAlong(dim int, index hlo.Value) []hlo.Value {
	indices := make([]hlo.Value, index.Rank())
	for d := range indices {
		indices[d] = index.Builder().Iota(index.DType(), index.Dims(), d)
	}
	indices[dim] = index
	return indices
}

// gatherAlong is torch.gather for indices that are known to be in range.
func gatherAlong(x hlo.Value, dim int, index hlo.Value) hlo.Value {
	return x.Gather(x.AllDims(), indicesAlong(dim, index)...)
}
