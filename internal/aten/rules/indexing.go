package rules

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// These are Python's x[...] with tensors, and the ops whose size is a mask's count.
func init() {
	aten.Register("index _unsafe_index", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		s := subscriptOf(c, x)
		c.LayOut(0, func(sizes []int) []int { return s.strides(c.View("self"), sizes) })
		return x.Gather(s.dims, s.indices...).Transpose(s.order...)
	}).Measuring(maskCounts).AtMost(maskSizes)

	aten.Register("index_put _index_put_impl _unsafe_index_put", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		c.StridesLike(0, "self")
		c.Require(!c.IsTensor("values") || c.View("values").DType == x.DType(), "values and self differ in dtype")
		values, combine := c.Converted("values", x.DType()), addOrReplace(c)
		if mask, at, ok := soleMask(c); ok {
			c.Require(slices.Equal(mask.Dims(), hlo.Pick(x.Dims(), at)), "the mask does not match self")
			return mask.BroadcastIn(x.Dims(), at...).Select(combine(x, values.Reshape()), x)
		}
		s := subscriptOf(c, x)
		picked := hlo.Pick(x.Gather(s.dims, s.indices...).Dims(), s.order)
		return x.Scatter(s.dims, s.indices, values.BroadcastTo(picked).Transpose(hlo.Inverse(s.order)...), combine)
	}).Measuring(func(c *aten.Call) hlo.Value {
		if _, _, ok := soleMask(c); ok {
			return hlo.Value{}
		}
		return maskCounts(c)
	}).AtMost(maskSizes)

	aten.Register("nonzero", func(c *aten.Call) hlo.Value {
		x, count := c.Tensor("self"), c.Measured()[0]
		if x.Rank() == 0 {
			return c.Zeros(hlo.Int64, count, 0)
		}
		c.Order(0, []int{1, 0})
		return hlo.Stack(1, coordinates(x.IsNonZero(), count)...).Convert(hlo.Int64)
	}).Measuring(func(c *aten.Call) hlo.Value { return countTrue(c.Tensor("self").IsNonZero()) }).
		AtMost(func(c *aten.Call) []int { return []int{c.View("self").Type().Elements()} })
	aten.Register("nonzero_static", func(c *aten.Call) hlo.Value {
		mask, size := c.Tensor("self").IsNonZero(), c.Int("size")
		if mask.Rank() == 0 {
			return c.Zeros(hlo.Int64, size, 0)
		}
		found := hlo.Stack(1, coordinates(mask, size)...).Convert(hlo.Int64)
		return found.Iota(0).Convert(hlo.Int64).Lt(countTrue(mask)).Select(found, c.Scalar("fill_value", hlo.Int64))
	}).Varying("fill_value")

	aten.Register("masked_select", func(c *aten.Call) hlo.Value {
		x, mask := maskedOperands(c)
		return x.Flatten().Gather([]int{0}, truePositions(mask, c.Measured()[0]))
	}).Measuring(func(c *aten.Call) hlo.Value {
		_, mask := maskedOperands(c)
		return countTrue(mask)
	}).AtMost(func(c *aten.Call) []int {
		_, mask := maskedOperands(c)
		return []int{mask.Type().Elements()}
	})
	aten.Register("masked_scatter", func(c *aten.Call) hlo.Value {
		x, mask := maskedOperands(c)
		source := c.Tensor("source").Flatten()
		c.Fail(countTrue(mask).Gt(source.Size(0)), fault.Runtime, "source has fewer elements than mask has ones")
		return mask.Select(source.Gather([]int{0}, trueRanks(mask)).Reshape(x.Dims()...), x)
	})
	// PyTorch's own formula goes through masked_select, and so would read a count to the host.
	aten.Register("masked_scatter_backward", func(c *aten.Call) hlo.Value {
		pair, sizes := hlo.Broadcast(c.Tensor("grad_output"), c.Tensor("mask")), c.Ints("sizes")
		flat := c.Zeros(pair[0].DType(), hlo.Product(sizes))
		return flat.Scatter([]int{0}, []hlo.Value{trueRanks(pair[1])}, pair[0].Flatten(), hlo.Replace).Reshape(sizes...)
	})

	aten.RegisterN("_assert_async", func(c *aten.Call) []hlo.Value {
		c.Fail(c.Tensor("self").Reshape().Eq(0), fault.Runtime, cmp.Or(c.String("assert_msg"), "the value is zero"))
		return nil
	})
}

func maskedOperands(c *aten.Call) (x, mask hlo.Value) {
	pair := hlo.Broadcast(c.Tensor("self"), c.Tensor("mask"))
	c.Require(pair[1].DType() == hlo.Bool, "mask must be bool")
	return pair[0], pair[1]
}

func isMask(index hlo.Value) bool {
	return index.Exists() && (index.DType() == hlo.Bool || index.DType() == hlo.Uint8)
}

func countTrue(mask hlo.Value) hlo.Value {
	return mask.Convert(indexType(mask.Type().Elements())).Sum(mask.AllDims()...).Convert(hlo.Int64)
}

func maskCounts(c *aten.Call) hlo.Value {
	var counts []hlo.Value
	for _, index := range c.Tensors("indices") {
		if isMask(index) {
			counts = append(counts, countTrue(index.Ne(0)))
		}
	}
	if counts == nil {
		return hlo.Value{}
	}
	return hlo.Stack(0, counts...)
}

func maskSizes(c *aten.Call) (sizes []int) {
	for _, index := range c.Tensors("indices") {
		if isMask(index) {
			sizes = append(sizes, index.Type().Elements())
		}
	}
	return sizes
}

// soleMask recognises x[mask] = one value, which needs no count. at holds the mask's dimensions in x.
func soleMask(c *aten.Call) (mask hlo.Value, at []int, ok bool) {
	indices := c.Tensors("indices")
	first := slices.IndexFunc(indices, hlo.Value.Exists)
	if first < 0 || !isMask(indices[first]) || slices.ContainsFunc(indices[first+1:], hlo.Value.Exists) || c.View("values").Type().Elements() != 1 {
		return hlo.Value{}, nil, false
	}
	return indices[first].Ne(0), hlo.Range(first, first+indices[first].Rank()), true
}

// trueRanks numbers a mask's true elements in row-major order, in a vector with -1 for the false ones.
func trueRanks(mask hlo.Value) hlo.Value {
	flat := mask.Flatten()
	return flat.Select(flat.Convert(indexType(flat.Dim(0))).CumSum(0).Sub(1), -1)
}

// truePositions returns the row-major positions of a mask's first count true elements.
func truePositions(mask hlo.Value, count int) hlo.Value {
	b, ranks := mask.Builder(), trueRanks(mask)
	return b.Zeros(ranks.DType(), count).Scatter([]int{0}, []hlo.Value{ranks}, b.Iota(ranks.DType(), ranks.Dims(), 0), hlo.Replace)
}

// coordinates is truePositions as one index for each dimension.
func coordinates(mask hlo.Value, count int) []hlo.Value {
	positions, indices := truePositions(mask, count), make([]hlo.Value, mask.Rank())
	for d := mask.Rank() - 1; d >= 0; d-- {
		// XLA's compiler crashes when it folds a division by zero.
		size := mask.Size(d).Max(1).Convert(positions.DType())
		indices[d], positions = positions.Rem(size), positions.Div(size)
	}
	return indices
}

// subscript is a list of advanced indices, as arguments for Gather.
type subscript struct {
	dims    []int
	indices []hlo.Value
	// order transposes Gather's result to PyTorch's, in which adjacent indices keep their place.
	order []int
	// layouts holds the sizes and strides of the indices.
	layouts []*tensor.View
}

// strides returns those of the result. PyTorch iterates over self, with no stride in the dimensions
// that the indices make, and over the indices, with none in the others.
func (s subscript) strides(self *tensor.View, sizes []int) []int {
	kept := hlo.Pick(self.Strides, hlo.Others(len(self.Sizes), s.dims...))
	picked := len(sizes) - len(kept)
	operands := []*tensor.View{{Sizes: sizes, Strides: hlo.Pick(slices.Concat(hlo.Repeat(0, picked), kept), s.order)}}
	for _, index := range s.layouts {
		spread := func(own []int, fill int) []int {
			return hlo.Pick(slices.Concat(hlo.Repeat(fill, picked-len(own)), own, hlo.Repeat(fill, len(kept))), s.order)
		}
		operands = append(operands, &tensor.View{Sizes: spread(index.Sizes, 1), Strides: spread(index.Strides, 0)})
	}
	return aten.PointwiseStrides(sizes, operands)
}

func subscriptOf(c *aten.Call, x hlo.Value) (s subscript) {
	dim, counts := 0, c.Measured()
	for i, index := range c.Tensors("indices") {
		switch {
		case !index.Exists():
			dim++
		case isMask(index):
			if index.Rank() == 0 {
				aten.Decline("a mask has no dimensions")
			}
			covered := hlo.Range(dim, dim+index.Rank())
			c.Require(slices.Equal(index.Dims(), hlo.Pick(x.Dims(), covered)), "a mask does not match self")
			s.dims, s.indices = append(s.dims, covered...), append(s.indices, coordinates(index.IsNonZero(), counts[0])...)
			s.layouts = append(s.layouts, &tensor.View{Sizes: counts[:1], Strides: []int{1}})
			dim, counts = dim+index.Rank(), counts[1:]
		default:
			s.dims, s.indices = append(s.dims, dim), append(s.indices, wrappedIndex(c, index, x, dim))
			s.layouts = append(s.layouts, c.Views("indices")[i])
			dim++
		}
	}
	c.Require(len(s.dims) > 0 && dim <= x.Rank(), "the indices do not fit %v", x.Type())
	for i, index := range s.indices {
		s.indices[i] = index.Convert(indexType(slices.Max(x.Dims())))
	}
	picked := hlo.Broadcast(s.indices...)[0].Rank()
	before, rank := s.dims[0], picked+x.Rank()-len(s.dims)
	if s.dims[len(s.dims)-1]-before >= len(s.dims) {
		before = 0
	}
	s.order = slices.Concat(hlo.Range(picked, picked+before), hlo.Range(0, picked), hlo.Range(picked+before, rank))
	return s
}
