package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("bincount", func(c *aten.Call) hlo.Value {
		x, size := binNumbers(c), c.Int("minlength")
		c.Require(size >= 0, "minlength is negative")
		if x.IsEmpty() {
			return c.Zeros(hlo.Int64, size)
		}
		c.Fail(x.Lt(0), fault.Runtime, "it only supports 1-d non-negative integral inputs")
		size = max(size, c.Measured()[0]+1)
		bins, weights := x.Convert(indexType(size)), c.Optional("weights")
		if !weights.Exists() {
			return tally([]int{size}, []hlo.Value{bins}, hlo.Value{}).Convert(hlo.Int64)
		}
		c.Require(slices.Equal(weights.Dims(), x.Dims()), "weights does not match self")
		if weights.DType() != hlo.Float32 {
			weights = weights.Convert(hlo.Float64)
		}
		return tally([]int{size}, []hlo.Value{bins}, weights)
	}).Measuring(func(c *aten.Call) hlo.Value { return binNumbers(c).Amax(0).Max(0) })

	aten.Register("histc", func(c *aten.Call) hlo.Value {
		x, bins := c.Tensor("self").Flatten(), c.Int("bins")
		c.Require((x.DType().IsFloat() || x.DType().IsInteger()) && bins > 0, "it needs real numbers, and at least one bin")
		// As on CUDA, integers are taken too: mixtures of experts count their tokens so.
		dtype := x.DType()
		if dtype.IsInteger() {
			x = x.Convert(hlo.Int64)
		}
		c.EachCall("the range is not valid", func(a aten.Args) bool { return isValidRange(a.Get("min"), a.Get("max")) })
		low, high := c.Scalar("min", x.DType()), c.Scalar("max", x.DType())
		if c.Branch() == 1 && !x.IsEmpty() {
			low, high = dataRange(c, x)
		}
		isPoint := low.Eq(high)
		low, high = isPoint.Select(stepAway(low, -1), low), isPoint.Select(stepAway(high, 1), high)
		bin := evenBin(x, low, high, bins).Min(bins - 1)
		return tally([]int{bins}, []hlo.Value{x.Ge(low).And(x.Le(high)).Select(bin, -1)}, hlo.Value{}).Convert(dtype)
	}).Branching(func(a aten.Args) int { return aten.BoolArg(a.Get("min").AsFloat() == a.Get("max").AsFloat()).Int })

	aten.RegisterN("histogram", func(c *aten.Call) []hlo.Value {
		x := c.Tensor("self")
		points := x.Reshape(x.Type().Elements(), 1)
		var edges []hlo.Value
		if c.IsTensor("bins") {
			edges = []hlo.Value{c.Tensor("bins")}
		} else {
			edges = evenEdges(c, points, []int{c.Int("bins")})
		}
		return []hlo.Value{histogram(c, points, edges), edges[0]}
	})
	aten.RegisterN("_histogramdd_bin_edges", func(c *aten.Call) []hlo.Value { return evenEdges(c, pointsOf(c), c.Ints("bins")) })
	aten.Register("_histogramdd_from_bin_cts", func(c *aten.Call) hlo.Value {
		points := pointsOf(c)
		return histogram(c, points, evenEdges(c, points, c.Ints("bins")))
	})
	aten.Register("_histogramdd_from_bin_tensors", func(c *aten.Call) hlo.Value { return histogram(c, pointsOf(c), c.Tensors("bins")) })
}

func binNumbers(c *aten.Call) hlo.Value {
	x := c.Tensor("self")
	c.Require(x.Rank() == 1 && x.DType().IsInteger(), "it needs a vector of integers")
	return x.Convert(hlo.Int64)
}

// tally sums weights into bins, or counts if there are none. A bin number out of range is dropped.
func tally(sizes []int, bins []hlo.Value, weights hlo.Value) hlo.Value {
	b := bins[0].Builder()
	if !weights.Exists() {
		weights = b.Int(indexType(bins[0].Dim(0)), 1)
	}
	return b.Zeros(weights.DType(), sizes...).Scatter(hlo.Range(0, len(sizes)), bins, weights, hlo.Value.Add)
}

func isValidRange(low, high *aten.Arg) bool {
	return low.AsFloat() <= high.AsFloat() && !math.IsInf(low.AsFloat(), 0) && !math.IsInf(high.AsFloat(), 0)
}

func dataRange(c *aten.Call, x hlo.Value) (low, high hlo.Value) {
	if x.DType().IsFloat() {
		c.Fail(x.IsFinite().Not(), fault.Runtime, "the range of the data is not finite")
	}
	return x.Amin(0), x.Amax(0)
}

// stepAway adds 1 or -1 to x. Where that would not change it, it gives the next float in that direction.
func stepAway(x hlo.Value, step int) hlo.Value {
	if !x.DType().IsFloat() {
		return x.Add(step)
	}
	bits := x.SignedBits()
	return x.Add(step).Eq(x).Select(bits.Add(bits.Lt(0).Select(bits.Const(-step), step)).Bitcast(x.DType()), x.Add(step))
}

// evenBin finds by division which of some equal bins holds x. A range of one number has only the first.
func evenBin(x, low, high hlo.Value, bins hlo.Operand) hlo.Value {
	return low.Eq(high).Select(0, x.Sub(low).Mul(bins).Div(high.Sub(low)).Convert(hlo.Int32))
}

// pointsOf returns self as a matrix with one point in each row.
func pointsOf(c *aten.Call) hlo.Value {
	x := c.Tensor("self")
	last := x.Rank() - 1
	c.Require(last >= 1, "self needs two dimensions")
	c.Require(!c.Has("weight") || slices.Equal(atLeast1D(c.Tensor("weight")).Dims(), x.Dims()[:last]), "weight does not match self")
	return x.Reshape(hlo.Product(x.Dims()[:last]), x.Dim(last))
}

// evenEdges returns the edges of equal bins for each coordinate, over the range argument or else the data.
func evenEdges(c *aten.Call, points hlo.Value, bins []int) (edges []hlo.Value) {
	dtype, given := points.DType(), c.Arg("range").Items
	c.Require(dtype == hlo.Float32 || dtype == hlo.Float64, "it needs float32 or float64")
	c.Require(len(bins) == points.Dim(1) && (!c.Has("range") || len(given) == 2*len(bins)), "bins or range does not match self")
	for d, count := range bins {
		c.Require(count > 0, "it needs at least one bin")
		low, high := points.Const(0), points.Const(1)
		if c.Has("range") {
			c.Require(isValidRange(&given[2*d], &given[2*d+1]), "the range is not valid")
			low, high = c.ConvertedItem("range", 2*d, dtype), c.ConvertedItem("range", 2*d+1, dtype)
		} else if !points.IsEmpty() {
			low, high = dataRange(c, points.At(1, d))
		}
		margin := low.Eq(high).Select(low.Const(0.5), 0)
		edges = append(edges, evenlySpaced(c, low.Sub(margin), high.Add(margin), count+1))
	}
	return edges
}

// histogram counts points between edges. Only the last bin includes its upper edge.
func histogram(c *aten.Call, points hlo.Value, edges []hlo.Value) hlo.Value {
	dtype, weights := points.DType(), c.Optional("weight")
	c.Require(dtype.IsFloat() && len(edges) == points.Dim(1), "it needs floats, and edges for each coordinate")
	if weights.Exists() {
		c.Require(weights.DType() == dtype, "weight and self differ in dtype")
		// PyTorch keeps a sum for each thread, so one running sum of float32 would lose several times as much.
		weights = weights.Reshape(points.Dim(0)).Convert(hlo.Float64)
	}
	sizes, bins := make([]int, len(edges)), make([]hlo.Value, len(edges))
	for d, edge := range edges {
		c.Require(edge.Rank() == 1 && edge.Dim(0) > 1 && edge.DType() == dtype, "bins must be a vector of edges in self's dtype")
		x := points.At(1, d)
		sizes[d] = edge.Dim(0) - 1
		low, high, count := edge.At(0, 0), edge.At(0, sizes[d]), edge.Size(0).Sub(1)
		bin := bisect(edge, x, true).Sub(1)
		if len(c.Ints("bins")) > 0 || c.Arg("bins").Kind == aten.Int {
			// PyTorch searches only next to the quotient, which shows where edges have been rounded to one number.
			bin = bin.Min(evenBin(x, low, high, count.Convert(dtype)).Add(1))
		}
		bins[d] = isAtLeast(x, low).And(isAtMost(x, high)).Select(bin.Min(count.Convert(hlo.Int32).Sub(1)), -1)
	}
	counts := tally(sizes, bins, weights).Convert(dtype)
	if c.Bool("density") {
		counts = counts.Div(counts.Sum(counts.AllDims()...))
		for d, edge := range edges {
			counts = counts.Div(edge.Narrow(0, 1, sizes[d]).Sub(edge.Narrow(0, 0, sizes[d])).BroadcastIn(sizes, d))
		}
	}
	return counts
}
