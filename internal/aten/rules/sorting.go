package rules

import (
	"math"
	"slices"
	"sync"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.RegisterN("sort", func(c *aten.Call) []hlo.Value {
		x := c.Tensor("self")
		c.StridesLike(0, "self")
		c.StridesLike(1, "self")
		values, indices := sorted(atLeast1D(x), c.Dim("dim", x.Rank()), c.Bool("descending"))
		return []hlo.Value{values.Reshape(x.Dims()...), indices.Reshape(x.Dims()...)}
	})
	aten.RegisterN("topk", func(c *aten.Call) []hlo.Value {
		x, k := c.Tensor("self"), c.Int("k")
		c.Require(x.DType() != hlo.Bool, "it takes no bools")
		dim := c.Dim("dim", x.Rank())
		if x.Rank() == 0 {
			c.Require((k == 0 || k == 1) && aten.NotComplex(x.DType()), "it needs a real number, and k in range")
			return []hlo.Value{x, c.Zeros(hlo.Int64)}
		}
		if last := x.Rank() - 1; c.Bool("largest") && aten.OpMathType(x.DType()) == hlo.Float32 {
			// TopK would put a NaN with a sign bit last.
			_, indices := x.IsNaN().Select(math.NaN(), x).MoveDim(dim, last).TopK(k)
			indices = indices.MoveDim(last, dim)
			return []hlo.Value{gatherAlong(x, dim, indices), indices.Convert(hlo.Int64)}
		}
		values, indices := sorted(x, dim, c.Bool("largest"))
		return []hlo.Value{values.Narrow(dim, 0, k), indices.Narrow(dim, 0, k)}
	})

	aten.RegisterN("kthvalue", func(c *aten.Call) []hlo.Value {
		c.Require(aten.NotBool(c.View("self").DType), "it takes no bools")
		return orderStatistic(c, func(values hlo.Value, dim int) hlo.Value {
			size := values.Dim(dim)
			c.EachCall("k is out of range", func(a aten.Args) bool { return a.Get("k").Int >= 1 && a.Get("k").Int <= size })
			return c.Scalar("k", hlo.Int32).Sub(1)
		})
	}).Varying("k")
	aten.RegisterN("median", func(c *aten.Call) []hlo.Value {
		return median(c, func(numbers, size hlo.Value) hlo.Value {
			return numbers.Lt(size).Select(numbers, size.Sub(1).Div(2))
		})
	})
	aten.RegisterN("nanmedian", func(c *aten.Call) []hlo.Value {
		return median(c, func(numbers, _ hlo.Value) hlo.Value { return numbers.Sub(1).Div(2) })
	})
	aten.RegisterN("mode", func(c *aten.Call) []hlo.Value {
		return orderStatistic(c, func(values hlo.Value, dim int) hlo.Value {
			position := values.Iota(dim)
			opens := isUnequal(values, rolled(values, dim, 1))
			length := position.Sub(opens.Select(position, 0).Scan(dim, 0, hlo.Value.Max))
			return reduction{x: length, dims: []int{dim}}.firstPosition(length.Amax(dim)).Convert(hlo.Int32)
		})
	})

	aten.Register("searchsorted", func(c *aten.Call) hlo.Value {
		side := c.String("side")
		c.Require(!c.Has("side") || side == "right" || side == "left" && !c.Bool("right"), "side cannot be %q", side)
		return insertionPoints(c, "sorted_sequence", side == "right" || c.Bool("right"))
	})
	aten.Register("bucketize", func(c *aten.Call) hlo.Value {
		c.Require(len(c.View("boundaries").Sizes) == 1, "boundaries must be a vector")
		return insertionPoints(c, "boundaries", c.Bool("right"))
	})
}

// sorted is a stable sort in which NaN is greater than any number.
func sorted(x hlo.Value, dim int, descending bool) (values, indices hlo.Value) {
	// The first array holds the keys.
	sort := func(arrays ...hlo.Value) []hlo.Value {
		return hlo.Sort(append(arrays, x.Iota(dim)), dim, func(left, right []hlo.Value) hlo.Value {
			low, high := left[0], right[0]
			if descending {
				low, high = high, low
			}
			return low.Lt(high).Or(high.IsNaN().And(low.IsNaN().Not()))
		})
	}
	plain := sync.OnceValue(func() []hlo.Value { return sort(x) })
	onBits := sync.OnceValue(func() []hlo.Value {
		results := sort(x.IsNaN().Select(^signMask(x), ordinal(x)), x.SignedBits())
		return []hlo.Value{results[1].Bitcast(x.DType()), results[2]}
	})
	result := func(i int) hlo.Value {
		return hlo.Unflushed(x.DType(), func() hlo.Value { return plain()[i] }, func() hlo.Value { return onBits()[i] })
	}
	return result(0), result(1).Convert(hlo.Int64)
}

// orderStatistic sorts self along dim, and returns the value and the index at the Int32 rank that
// choose gives for each slice. With no dim, it returns only the value, from all elements.
func orderStatistic(c *aten.Call, choose func(values hlo.Value, dim int) hlo.Value) []hlo.Value {
	r := nonEmptyReduction(c)
	x, dim := r.x.Flatten(), 0
	if c.Has("dim") {
		x, dim = atLeast1D(r.x), c.Dim("dim", r.x.Rank())
	}
	values, indices := sorted(x, dim, false)
	kept := hlo.Pick(x.Dims(), hlo.Others(x.Rank(), dim))
	rank := choose(values, dim).BroadcastTo(kept).Unsqueeze(dim)
	chosen := func(x hlo.Value) hlo.Value { return r.shaped(gatherAlong(x, dim, rank).Squeeze(dim)) }
	if !c.Has("dim") {
		return []hlo.Value{chosen(values)}
	}
	return []hlo.Value{chosen(values), chosen(indices)}
}

// median takes the rank from a slice's size, and its count of elements that are not NaN.
func median(c *aten.Call, rank func(numbers, size hlo.Value) hlo.Value) []hlo.Value {
	self := c.View("self")
	c.Require(aten.OnReals.Accepts(self.DType), "it needs real numbers")
	switch {
	case c.Has("dim") || !self.IsEmpty():
	case self.DType.IsFloat():
		return []hlo.Value{c.Builder.Float(self.DType, math.NaN())}
	case self.DType.Size() < 4:
		// PyTorch casts NaN to the integer type, by way of at least 32 bits.
		return []hlo.Value{c.Zeros(self.DType)}
	default:
		return []hlo.Value{c.Lowest(self.DType)}
	}
	return orderStatistic(c, func(values hlo.Value, dim int) hlo.Value {
		return rank(values.IsNaN().Not().Convert(hlo.Int32).Sum(dim), values.Size(dim).Convert(hlo.Int32))
	})
}

// insertionPoints is searchsorted for self in the named sequences.
func insertionPoints(c *aten.Call, name string, right bool) hlo.Value {
	dtype := aten.ResultType(c.DefaultDType(), c.Arg(name), c.Arg("self"))
	c.Require(aten.OnReals.Accepts(dtype), "it needs real numbers")
	sequences, x := c.Tensor(name).Convert(dtype), c.Converted("self", dtype)
	last := sequences.Rank() - 1
	c.Require(last == 0 || x.Rank() == last+1 && slices.Equal(x.Dims()[:last], sequences.Dims()[:last]), "self does not match %s", name)
	if sorter := c.Optional("sorter"); sorter.Exists() {
		c.Require(sorter.Type().Equal(hlo.Type{DType: hlo.Int64, Dims: sequences.Dims()}), "sorter does not match %s", name)
		sequences = gatherAlong(sequences, last, checkedIndex(c, sorter, sequences, last, fault.Runtime))
	}
	if c.Bool("out_int32") {
		return bisect(sequences, x, right).Convert(hlo.Int32)
	}
	return bisect(sequences, x, right).Convert(hlo.Int64)
}

// bisect returns where each x belongs in a sorted vector, or in its own row of several: before its
// equals, or with right after them. It probes as the CPU does, so even NaN gives the same answer.
func bisect(sequences, x hlo.Value, right bool) hlo.Value {
	last, below := sequences.Rank()-1, isAtMost
	if right {
		below = isLess
	}
	low := x.Builder().Zeros(indexType(sequences.Dim(last)), x.Dims()...)
	if sequences.IsEmpty() || x.IsEmpty() {
		return low
	}
	return hlo.While([]hlo.Value{low, low.Full(sequences.Size(last).Convert(low.DType())), sequences, x},
		func(s []hlo.Value) hlo.Value { return anywhere(s[0].Lt(s[1])) },
		func(s []hlo.Value) []hlo.Value {
			low, high, sequences, x := s[0], s[1], s[2], s[3]
			middle := low.Add(high.Sub(low).ShiftRight(1))
			indices := []hlo.Value{middle}
			if last > 0 {
				indices = indicesAlong(last, middle)
			}
			goesLeft := below(x, sequences.Gather(sequences.AllDims(), indices...)).Or(low.Eq(high))
			return []hlo.Value{goesLeft.Select(low, middle.Add(1)), goesLeft.Select(middle, high), sequences, x}
		})[0]
}
