package tpu

import (
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/strided"
)

// A TPU moves one element in about the time that it compares thousands. So a gather or a scatter of single elements
// compares each index with every place that it could name, unless those are very many. PyTorch/XLA does the same.
const mostComparedPlaces = 8192

// comparison lays out an array with an element for each index and each place that it could name. It has the
// dimensions of the indices, and then the searched ones of the indexed array.
type comparison struct {
	dims []int
	// at gives the place in dims of each dimension of the indexed array. Where the index is only a count along a
	// dimension, as most of torch.gather's are, the two dimensions are one.
	at []int
	// matches is true where an index names its place.
	matches          hlo.Value
	listed, searched []int
}

// compare returns nil if the indices name whole slices, or if comparing would cost too much.
func compare(in hlo.Instr, x, places hlo.Value, clamps bool) *comparison {
	if len(in.Dimensions()) < x.Rank() {
		return nil
	}
	rank := places.Rank() - 1
	c := &comparison{dims: slices.Clone(places.Dims()[:rank]), listed: hlo.Range(0, rank)}
	indices := []hlo.Value{places}
	if producer, parts := places.Producer(); producer.Name() == "stablehlo.concatenate" && len(parts) == x.Rank() && producer.Dimensions()[0] == rank {
		indices = parts
	}
	for d, size := range x.Dims() {
		if along := countedAlong(indices, d, x.Rank()); along >= 0 && c.dims[along] == size && !slices.Contains(c.at, along) {
			c.at = append(c.at, along)
		} else {
			c.at, c.searched, c.dims = append(c.at, len(c.dims)), append(c.searched, len(c.dims)), append(c.dims, size)
		}
	}
	if hlo.Product(hlo.Pick(c.dims, c.searched)) > mostComparedPlaces && hlo.Product(c.dims) > x.Type().Elements() {
		return nil
	}
	c.matches = x.Builder().Int(hlo.Bool, 1).BroadcastTo(c.dims)
	for d, at := range c.at {
		if at >= rank {
			index := places.At(rank, d)
			if clamps {
				index = index.Max(0).Min(x.Dim(d) - 1)
			}
			// A TPU compares 64-bit integers in halves.
			index = index.Max(-1).Min(x.Dim(d)).Convert(hlo.Int32)
			c.matches = c.matches.And(c.spread(index).Eq(c.matches.Iota(at)))
		}
	}
	return c
}

// countedAlong returns the dimension along which one part of the indices counts from zero, or else -1.
func countedAlong(parts []hlo.Value, part, count int) int {
	if len(parts) != count {
		return -1
	}
	view := strided.Of(parts[part])
	if producer, _ := view.Buffer.Producer(); producer.Name() == "stablehlo.iota" {
		counted := producer.Dimensions()[0]
		for d, size := range view.Sizes {
			if size > 1 && size == view.Buffer.Dim(counted) && view.Strides[d] == strided.RowMajor(view.Buffer.Dims())[counted] {
				return d
			}
		}
	}
	return -1
}

// spread takes an array with the dimensions of the indices.
func (c *comparison) spread(x hlo.Value) hlo.Value { return x.BroadcastIn(c.dims, c.listed...) }

// rising returns the dimensions of the indexed array in the order in which dims has them.
func (c *comparison) rising() []int {
	return slices.SortedFunc(slices.Values(hlo.Range(0, len(c.at))), func(a, b int) int { return c.at[a] - c.at[b] })
}

// picked returns the one element of x along dims at which mask is true, with all its bits.
func picked(x, mask hlo.Value, dims []int) hlo.Value {
	switch dtype := x.DType(); {
	case dtype.IsComplex():
		return picked(x.Real(), mask, dims).Complex(picked(x.Imag(), mask, dims))
	case dtype == hlo.Float64:
		return target.Reduced(mask.Select(x, math.Inf(-1)), x.Const(math.Inf(-1)), dims, hlo.Value.Max)
	case dtype.IsFloat():
		return picked(x.Bitcast(hlo.Unsigned(dtype.Size())), mask, dims).Bitcast(dtype)
	}
	return mask.Select(x, 0).Any(dims...)
}

func gatherByComparing(in hlo.Instr, operands []hlo.Value) hlo.Value {
	x := operands[0]
	c := compare(in, x, operands[1], true)
	if c == nil {
		return hlo.Value{}
	}
	return picked(x.Transpose(c.rising()...).BroadcastIn(c.dims, slices.Sorted(slices.Values(c.at))...), c.matches, c.searched)
}

func scatterByComparing(in hlo.Instr, operands []hlo.Value) hlo.Value {
	x, combine := operands[0], target.Combinations[in.Combination()]
	c := compare(in, x, operands[1], false)
	if c == nil || combine == nil && !in.Overwrites() {
		return hlo.Value{}
	}
	updates, others := c.spread(operands[2]), hlo.Others(len(c.dims), c.at...)
	inOrder := func(y hlo.Value) hlo.Value { return y.Transpose(hlo.Inverse(c.rising())...) }
	isHit := inOrder(c.matches.Any(others...))
	if combine == nil {
		// Of several updates to one place, the last wins.
		order := c.spread(x.Builder().Positions(hlo.Int32, operands[2].Dims()))
		last := c.matches.Select(order, -1).Amax(others...).BroadcastIn(c.dims, slices.Sorted(slices.Values(c.at))...)
		return isHit.Select(inOrder(picked(updates, order.Eq(last), others)), x)
	}
	none := x.Const(0)
	switch in.Combination() {
	case "stablehlo.maximum":
		none = x.Builder().Lowest(x.DType())
	case "stablehlo.minimum":
		none = x.Builder().Greatest(x.DType())
	case "stablehlo.multiply":
		none = x.Const(1)
	case "stablehlo.and":
		none = none.Not()
	}
	return isHit.Select(combine(x, inOrder(target.Reduced(c.matches.Select(updates, none), none, others, combine))), x)
}
