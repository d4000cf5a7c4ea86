package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// The values of EmbeddingBagMode.
const (
	bagSum = iota
	bagMean
	bagMax
)

func init() {
	aten.RegisterN("_embedding_bag _embedding_bag_forward_only", embeddingBag)
	aten.Register("_embedding_bag_dense_backward", func(c *aten.Call) hlo.Value {
		grad, sizes := c.RealOpMath("grad"), c.Tensor("bag_size")
		sizes = sizes.Narrow(0, 0, grad.Dim(0)).Unsqueeze(1)
		if c.Int("mode") == bagMax {
			table := c.Zeros(grad.DType(), c.Int("num_weights"), grad.Dim(1))
			winners := sizes.Gt(0).Select(c.Tensor("maximum_indices"), -1).Convert(hlo.Int32)
			return table.Scatter([]int{0, 1}, []hlo.Value{winners, winners.Iota(1)}, grad, hlo.Value.Add)
		}
		if c.Int("mode") == bagMean {
			grad = grad.Div(sizes.Max(1).Convert(grad.DType()))
		}
		return tableGradient(c, sampleWeighted(c, gradientOfBags(c, grad)), c.View("grad").DType)
	})
	aten.Register("_embedding_bag_per_sample_weights_backward", func(c *aten.Call) hlo.Value {
		c.Require(c.Int("mode") == bagSum, "only sums have weights")
		indices := c.Tensor("indices")
		products := gradientOfBags(c, c.RealOpMath("grad")).Mul(c.RealOpMath("weight").Gather([]int{0}, indices)).Sum(1)
		return indices.Eq(c.Int("padding_idx")).Select(0, products)
	})
}

// embeddingBag returns the bags, the bag of each index, each bag's size, and the rows that hold maxima.
func embeddingBag(c *aten.Call) []hlo.Value {
	table, indices, offsets, mode := c.RealOpMath("weight"), c.Tensor("indices"), c.Tensor("offsets"), c.Int("mode")
	c.Require(table.Rank() == 2 && indices.Rank() == 1 && offsets.Rank() == 1 && mode >= bagSum && mode <= bagMax &&
		(offsets.DType() == hlo.Int32 || offsets.DType() == hlo.Int64), "it cannot take %v, %v and %v", table.Type(), indices.Type(), offsets.Type())
	c.Require(mode == bagSum || !c.Has("per_sample_weights"), "only sums have weights")
	count, integer := offsets.Dim(0), aten.PromoteTypes(indices.DType(), offsets.DType())
	if c.Bool("include_last_offset") {
		count--
	}
	previous := zeroPadded(offsets, 0, 1, -1, 0)
	c.Fail(offsets.Iota(0).Eq(0).And(offsets.Ne(0)).Or(offsets.Lt(previous)).Or(offsets.Gt(indices.Size(0).Convert(offsets.DType()))),
		fault.Runtime, "offsets must rise from 0 to at most the number of indices")
	indices = checkedIndex(c, indices, table, 0, fault.Runtime)
	bagOf := c.Zeros(hlo.Int32, indices.Dim(0)).Scatter([]int{0}, []hlo.Value{offsets}, c.Bits(hlo.Int32, 1), hlo.Value.Add).CumSum(0).Sub(1)
	members := []hlo.Value{indices.Eq(c.Int("padding_idx")).Select(-1, bagOf)}
	perBag := func(values hlo.Value, identity hlo.Operand, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
		return values.Const(identity).BroadcastTo(hlo.With(values.Dims(), 0, count)).Scatter([]int{0}, members, values, combine)
	}
	rows, sizes := sampleWeighted(c, table.Gather([]int{0}, indices)), perBag(bagOf.Full(1), 0, hlo.Value.Add)
	if c.Int("padding_idx") < 0 && count > 0 {
		// Every index counts, which spares a scatter. The last offset is followed by the end of the indices.
		starts := offsets.Convert(hlo.Int32)
		ends := starts.Iota(0).Eq(starts.Size(0).Convert(hlo.Int32).Sub(1)).Select(indices.Size(0).Convert(hlo.Int32), zeroPadded(starts, 0, -1, 1, 0))
		sizes = ends.Sub(starts).Narrow(0, 0, count)
	}
	bags, winners := perBag(rows, 0, hlo.Value.Add), sizes.Full(0)
	switch mode {
	case bagMean:
		bags = bags.Div(sizes.Max(1).Convert(bags.DType()).Unsqueeze(1))
	case bagMax:
		// The first of equal rows wins. As on the CPU, a NaN wins only if it comes first.
		isFirst := perBag(bagOf.Iota(0), math.MaxInt32, hlo.Value.Min).Gather([]int{0}, bagOf).Eq(bagOf.Iota(0))
		keys := rows.IsNaN().Select(isFirst.Unsqueeze(1).Select(math.Inf(1), rows.Const(math.Inf(-1))), rows)
		isBest := perBag(keys, math.Inf(-1), hlo.Value.Max).Gather([]int{0}, bagOf).Eq(keys)
		best, filled := perBag(isBest.Select(rows.Iota(0), math.MaxInt32), math.MaxInt32, hlo.Value.Min), sizes.Gt(0).Unsqueeze(1)
		bags, winners = filled.Select(rows.Gather([]int{0, 1}, best, best.Iota(1)), 0), filled.Select(indices.Gather([]int{0}, best), 0)
	}
	return []hlo.Value{c.Narrowed(bags), bagOf.Convert(integer), sizes.Convert(integer), winners.Convert(integer)}
}

func sampleWeighted(c *aten.Call, rows hlo.Value) hlo.Value {
	if !c.Has("per_sample_weights") {
		return rows
	}
	weights := c.RealOpMath("per_sample_weights")
	c.Require(slices.Equal(weights.Dims(), rows.Dims()[:1]), "per_sample_weights needs one entry for each index")
	return rows.Mul(weights.Unsqueeze(1))
}

// gradientOfBags returns, for each index, the gradient of its bag. Indices after the last offset have none.
func gradientOfBags(c *aten.Call, grad hlo.Value) hlo.Value {
	bagOf := c.Tensor("offset2bag")
	if !slices.Equal(bagOf.Dims(), c.View("indices").Sizes) {
		aten.Decline("offset2bag was left out")
	}
	return bagOf.Lt(grad.Size(0).Convert(bagOf.DType())).Unsqueeze(1).Select(grad.Gather([]int{0}, bagOf), 0)
}
