package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// PyTorch reduces along the ragged dimension of a jagged tensor by way of a padded one. These rules go there and back.
func init() {
	aten.Register("_jagged_to_padded_dense_forward", func(c *aten.Call) hlo.Value {
		values, starts, ends := c.Tensor("values"), jaggedStarts(c), jaggedEnds(c)
		c.Require(len(c.Ints("max_lengths")) == 1 && values.Rank() > 0, "it takes one ragged dimension")
		count := values.Size(0)
		c.Fail(ends.Lt(starts).Or(starts.Lt(0)).Or(ends.Gt(count)), fault.Runtime, "the offsets must rise, and lie within the values")
		rows := c.Iota(hlo.Int64, []int{starts.Dim(0), c.Ints("max_lengths")[0]}, 1).Add(asColumn(starts))
		padding, dims := c.Converted("padding_value", values.DType()), slices.Concat(rows.Dims(), values.Dims()[1:])
		if values.IsEmpty() {
			return padding.BroadcastTo(dims)
		}
		return rows.Lt(asColumn(ends)).BroadcastIn(dims, 0, 1).Select(values.Gather([]int{0}, rows.Min(count.Sub(1)).Max(0)), padding)
	})

	aten.Register("_padded_dense_to_jagged_forward", func(c *aten.Call) hlo.Value {
		dense, starts, ends := c.Tensor("dense"), jaggedStarts(c), jaggedEnds(c)
		c.Require(dense.Rank() >= 2 && dense.Dim(0) == starts.Dim(0), "there must be an offset for each row, and one more")
		total := 0
		if c.Has("total_L") {
			total = c.Int("total_L")
		} else {
			total = c.Measured()[0]
		}
		result := c.Zeros(dense.DType(), slices.Concat([]int{total}, dense.Dims()[2:])...)
		if dense.IsEmpty() || result.IsEmpty() {
			return result
		}
		lengths := ends.Sub(starts)
		c.Fail(lengths.Lt(0).Or(lengths.Gt(dense.Size(1))).Or(ends.Amax(0).Ne(result.Size(0))), fault.Runtime, "the offsets do not fit the tensor")
		rows := c.Iota(hlo.Int64, []int{total}, 0)
		// A row's document is the number of documents that have ended by then.
		documents := asColumn(rows).Ge(ends).Convert(hlo.Int64).Sum(1).Min(dense.Size(0).Sub(1))
		places := rows.Sub(starts.Gather([]int{0}, documents)).Min(dense.Size(1).Sub(1)).Max(0)
		return dense.Gather([]int{0, 1}, documents, places)
	}).Measuring(func(c *aten.Call) hlo.Value {
		if c.Has("total_L") {
			return hlo.Value{}
		}
		return jaggedEnds(c).Amax(0).Max(0)
	})
}

func jaggedOffsets(c *aten.Call) hlo.Value {
	c.Require(len(c.Views("offsets")) == 1, "it takes one ragged dimension")
	offsets := c.Item("offsets", 0)
	c.Require(offsets.Rank() == 1 && offsets.Dim(0) > 0 && offsets.DType().IsInteger(), "the offsets must be a vector of integers")
	return offsets.Convert(hlo.Int64)
}

func jaggedStarts(c *aten.Call) hlo.Value {
	offsets := jaggedOffsets(c)
	return offsets.Narrow(0, 0, offsets.Dim(0)-1)
}

func jaggedEnds(c *aten.Call) hlo.Value {
	offsets := jaggedOffsets(c)
	return offsets.Narrow(0, 1, offsets.Dim(0)-1)
}
