package rules

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// Up to this many taps, a gradient is summed tap by tap, which a TPU runs far faster than a scatter.
const maxUnrolledTaps = 27

func init() {
	for _, rank := range []int{2, 3} {
		name := fmt.Sprintf("max_pool%dd_with_indices", rank)
		aten.RegisterN(name, func(c *aten.Call) []hlo.Value {
			c.FormatLike(0, "self")
			c.FormatLike(1, "self")
			// The CPU pools a volume with its channels last as a batch of one.
			if self, order := c.View("self"), []int{1, 2, 3, 0}; rank == 3 && len(self.Sizes) == 4 && !self.IsContiguous() && self.IsDenseIn(order) {
				c.Order(0, order)
				c.Order(1, order)
			}
			x := c.Tensor("self")
			return maxPool(x, poolingWindow(c, x.Type(), rank))
		})
		aten.Register(name+"_backward", func(c *aten.Call) hlo.Value {
			c.FormatLike(0, "self")
			self, grad, indices := c.View("self").Type(), c.OpMath("grad_output"), c.Tensor("indices")
			w, lead := poolingWindow(c, self, rank), len(self.Dims)-rank
			pooled := slices.Concat(self.Dims[:lead], w.Places(self.Dims[lead:]))
			c.Require(slices.Equal(grad.Dims(), pooled) && slices.Equal(indices.Dims(), pooled), "the gradient does not match the output")
			operands := []hlo.Value{grad, indices.Convert(hlo.Int32), c.Tensor("self").Convert(grad.DType())}
			return hlo.Composite(hlo.MaxGradientName, w.Attributes(), operands, func(x []hlo.Value) []hlo.Value {
				return []hlo.Value{maxPoolGradient(x[0], x[1], self.Dims, w)}
			})[0]
		})

		name = fmt.Sprintf("avg_pool%dd", rank)
		aten.Register(name, func(c *aten.Call) hlo.Value {
			x := c.Tensor("self")
			w, divisors := averagingWindow(c, rank)
			c.NarrowDType = x.DType()
			return windowSums(aten.Widened(x), w).Div(divisors)
		})
		aten.Register(name+"_backward", func(c *aten.Call) hlo.Value {
			grad, dims := pooledGradient(c, rank)
			w, divisors := averagingWindow(c, rank)
			lead, ones := len(dims)-rank, hlo.Repeat(1, rank)
			c.Require(slices.Equal(grad.Dims()[lead:], w.Places(dims[lead:])), "the gradient does not match the output")
			// With the outputs set a stride apart, each input sums the windows that cover it.
			grad = grad.Div(divisors)
			back := hlo.Window{Sizes: w.Sizes, Strides: ones, Dilations: ones, Low: make([]int, rank), High: make([]int, rank)}
			for d, size := range w.Sizes {
				grad = zeroPadded(grad, lead+d, size-1-w.Low[d], dims[lead+d]+w.Low[d]-(grad.Dim(lead+d)-1)*w.Strides[d]-1, w.Strides[d]-1)
			}
			return windowSums(grad, back)
		})
	}
}

// poolingWindow reads the usual pooling arguments. ceil_mode becomes more padding at the far end.
func poolingWindow(c *aten.Call, input hlo.Type, rank int) hlo.Window {
	lead := len(input.Dims) - rank
	c.Require((lead == 1 || lead == 2) && !slices.Contains(input.Dims[lead-1:], 0) && aten.OnReals.Accepts(input.DType), "it cannot pool %v", input)
	w := hlo.Window{Sizes: c.IntsOf("kernel_size", rank), Dilations: hlo.Repeat(1, rank), Low: c.IntsOf("padding", rank)}
	w.Strides, w.High = w.Sizes, slices.Clone(w.Low)
	if len(c.Ints("stride")) > 0 {
		w.Strides = c.IntsOf("stride", rank)
	}
	if c.Has("dilation") {
		w.Dilations = c.IntsOf("dilation", rank)
	}
	for d := range rank {
		c.Require(w.Low[d] >= 0 && w.Low[d] <= w.Sizes[d]/2, "padding must be at most half the kernel")
		if c.Bool("ceil_mode") {
			// The last place must still start before the far padding.
			w.High[d] = min(w.High[d]+w.Strides[d]-1, (w.Sizes[d]-1)*w.Dilations[d])
		}
	}
	c.Require(slices.Min(w.Places(input.Dims[lead:])) > 0, "the window does not fit the input")
	return w
}

// averagingWindow returns the window, and what the sum at each of its places is divided by.
func averagingWindow(c *aten.Call, rank int) (w hlo.Window, divisors hlo.Value) {
	formatImageLike(c, rank, 0)
	self := c.View("self").Type()
	c.Require(self.DType.IsFloat() || self.DType == hlo.Int64, "it cannot average %v", self.DType)
	w = poolingWindow(c, self, rank)
	sizes := self.Dims[len(self.Dims)-rank:]
	divisors, places := c.Bits(hlo.Int32, 1), w.Places(sizes)
	for d, size := range sizes {
		c.Require(rank == 2 || size >= w.Sizes[d], "the input is smaller than the window")
		margin := 0
		if c.Bool("count_include_pad") {
			margin = w.Low[d]
		}
		start := c.Iota(hlo.Int32, places, d).Mul(w.Strides[d]).Sub(w.Low[d])
		end := c.Zeros(hlo.Bool, size).Size(0).Convert(hlo.Int32).Add(margin)
		divisors = divisors.Mul(start.Add(w.Sizes[d]).Min(end).Sub(start.Max(-margin)))
	}
	if c.Has("divisor_override") {
		c.Require(c.Int("divisor_override") != 0, "the divisor must not be zero")
		divisors = c.Bits(hlo.Int64, uint64(c.Int("divisor_override")))
	}
	return w, divisors.Convert(aten.OpMathType(self.DType))
}

func windowSums(x hlo.Value, w hlo.Window) hlo.Value {
	return hlo.ReduceWindow([]hlo.Value{x}, []hlo.Value{x.Const(0)}, w, hlo.Binary(hlo.Value.Add))[0]
}

// withPositions pairs x with positions in its last rank dimensions, and gives poolWinner's identities.
func withPositions(x hlo.Value, rank int) (located, identities []hlo.Value) {
	b := x.Builder()
	positions := b.Positions(hlo.Int32, x.Dims()[x.Rank()-rank:]).BroadcastTo(x.Dims())
	return []hlo.Value{x, positions}, []hlo.Value{b.Lowest(x.DType()), b.Greatest(hlo.Int32)}
}

// poolWinner picks the greater of two located values. As in PyTorch, the first of equal numbers
// wins, and the last of several NaNs.
func poolWinner(l, r []hlo.Value) []hlo.Value {
	tie := l[0].Eq(r[0]).And(l[1].Lt(r[1]))
	nan := l[0].IsNaN().And(r[0].IsNaN().Not().Or(l[1].Gt(r[1])))
	left := l[0].Gt(r[0]).Or(tie).Or(nan)
	return []hlo.Value{left.Select(l[0], r[0]), left.Select(l[1], r[1])}
}

// maxPool returns the maxima, and their positions in the pooled dimensions.
func maxPool(x hlo.Value, w hlo.Window) []hlo.Value {
	positions := hlo.Composite(hlo.MaxPositionsName, w.Attributes(), []hlo.Value{x}, func(x []hlo.Value) []hlo.Value {
		located, identities := withPositions(x[0], len(w.Sizes))
		return hlo.ReduceWindow(located, identities, w, poolWinner)[1:]
	})[0]
	// The maxima are computed apart, so that inference does not pay for positions.
	maxima := hlo.ReduceWindow([]hlo.Value{x}, []hlo.Value{x.Builder().Lowest(x.DType())}, w, hlo.Binary(hlo.Value.Max))[0]
	return []hlo.Value{maxima, positions.Convert(hlo.Int64)}
}

func maxPoolGradient(grad, indices hlo.Value, dims []int, w hlo.Window) hlo.Value {
	b, lead := grad.Builder(), len(dims)-len(w.Sizes)
	if hlo.Product(w.Sizes) > maxUnrolledTaps {
		return scatterToPlanes(grad, indices, dims, lead, hlo.Value.Add)
	}
	positions := b.Positions(hlo.Int32, dims[lead:])
	sum := b.Zeros(grad.DType(), dims...)
	for tap := range hlo.Product(w.Sizes) {
		low, interior := hlo.Repeat(0, len(dims)), hlo.Repeat(0, len(dims))
		for d, size := range w.Sizes {
			low[lead+d], interior[lead+d] = tap%size*w.Dilations[d]-w.Low[d], w.Strides[d]-1
			tap /= size
		}
		// Each output moves to the input that this tap of its window covers.
		high := make([]int, len(dims))
		for d := lead; d < len(dims); d++ {
			high[d] = dims[d] - low[d] - (grad.Dim(d)-1)*(interior[d]+1) - 1
		}
		chosen := indices.Pad(-1, low, high, interior).Eq(positions)
		sum = sum.Add(chosen.Select(grad.Pad(0, low, high, interior), 0))
	}
	return sum
}

// scatterToPlanes combines values into zeros of shape dims, at flat positions within dims[lead:].
func scatterToPlanes(values, positions hlo.Value, dims []int, lead int, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	var indices []hlo.Value
	for d := range lead {
		indices = append(indices, positions.Iota(d))
	}
	planes := values.Builder().Zeros(values.DType(), append(dims[:lead:lead], hlo.Product(dims[lead:]))...)
	return planes.Scatter(planes.AllDims(), append(indices, positions.Convert(hlo.Int32)), values, combine).Reshape(dims...)
}
