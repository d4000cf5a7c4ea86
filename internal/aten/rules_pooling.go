package aten

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/hlo"
)

// Up to this many taps, a gradient is summed tap by tap, which a TPU runs far faster than a scatter.
const maxUnrolledTaps = 27

func init() {
	for _, rank := range []int{2, 3} {
		name := fmt.Sprintf("max_pool%dd_with_indices", rank)
		ruleN(name, func(c *Call) []hlo.Value {
			c.FormatLike(0, "self")
			c.FormatLike(1, "self")
			x := c.Tensor("self")
			return maxPool(x, poolingWindow(c, x.Type(), rank))
		})
		rule(name+"_backward", func(c *Call) hlo.Value {
			c.FormatLike(0, "self")
			self, grad, indices := c.View("self").Type(), c.OpMath("grad_output"), c.Tensor("indices")
			w, lead := poolingWindow(c, self, rank), len(self.Dims)-rank
			pooled := slices.Concat(self.Dims[:lead], w.Places(self.Dims[lead:]))
			c.Require(slices.Equal(grad.Dims(), pooled) && slices.Equal(indices.Dims(), pooled), "the gradient does not match the output")
			return maxPoolGradient(grad, indices.Convert(hlo.Int32), self.Dims, w)
		})
	}
}

// poolingWindow reads the usual pooling arguments. ceil_mode becomes more padding at the far end.
func poolingWindow(c *Call, input hlo.Type, rank int) hlo.Window {
	lead := len(input.Dims) - rank
	c.Require((lead == 1 || lead == 2) && !slices.Contains(input.Dims[lead-1:], 0) && onReals.accepts(input.DType), "it cannot pool %v", input)
	w := hlo.Window{Sizes: c.IntsOf("kernel_size", rank), Dilations: hlo.Repeat(1, rank), Low: c.IntsOf("padding", rank)}
	if w.Strides, w.High = w.Sizes, slices.Clone(w.Low); len(c.Ints("stride")) > 0 {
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

// maxPool returns the maxima, and their positions in the pooled dimensions. As in PyTorch, the first
// of equal numbers wins, and the last of several NaNs.
func maxPool(x hlo.Value, w hlo.Window) []hlo.Value {
	b := x.Builder()
	positions := b.Positions(hlo.Int32, x.Dims()[x.Rank()-len(w.Sizes):]).BroadcastTo(x.Dims())
	identities := []hlo.Value{b.Lowest(x.DType()), b.Greatest(hlo.Int32)}
	located := hlo.ReduceWindow([]hlo.Value{x, positions}, identities, w, func(l, r []hlo.Value) []hlo.Value {
		tie := l[0].Eq(r[0]).And(l[1].Lt(r[1]))
		nan := l[0].IsNaN().And(r[0].IsNaN().Not().Or(l[1].Gt(r[1])))
		left := l[0].Gt(r[0]).Or(tie).Or(nan)
		return []hlo.Value{left.Select(l[0], r[0]), left.Select(l[1], r[1])}
	})
	// The maxima are computed apart, so that inference does not pay for positions.
	maxima := hlo.ReduceWindow([]hlo.Value{x}, identities[:1], w, hlo.Binary(hlo.Value.Max))[0]
	return []hlo.Value{maxima, located[1].Convert(hlo.Int64)}
}

func maxPoolGradient(grad, indices hlo.Value, dims []int, w hlo.Window) hlo.Value {
	b, lead := grad.Builder(), len(dims)-len(w.Sizes)
	if hlo.Product(w.Sizes) > maxUnrolledTaps {
		return scatterToPlanes(grad, indices, dims, lead)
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

// scatterToPlanes sums values into zeros of shape dims, at flat positions within dims[lead:].
func scatterToPlanes(values, positions hlo.Value, dims []int, lead int) hlo.Value {
	var indices []hlo.Value
	for d := range lead {
		indices = append(indices, positions.Iota(d))
	}
	planes := values.Builder().Zeros(values.DType(), append(dims[:lead:lead], hlo.Product(dims[lead:]))...)
	return planes.Scatter(planes.AllDims(), append(indices, positions), values, hlo.Value.Add).Reshape(dims...)
}
