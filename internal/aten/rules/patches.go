package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// These ops move elements between an image's channels and its pixels.
func init() {
	aten.Register("im2col", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		lead := planeDims(c, x.Dims(), 2)
		c.Require(x.Dim(lead-1) > 0 && !x.DType().IsInteger(), "it cannot unfold %v", x.Type())
		w, places := patchWindow(c, x.Dims()[lead:])
		return patches(x, w).Reshape(slices.Concat(x.Dims()[:lead-1], []int{x.Dim(lead-1) * hlo.Product(w.Sizes), hlo.Product(places)})...)
	})
	aten.Register("col2im", func(c *aten.Call) hlo.Value {
		x, sizes := c.Tensor("self"), c.Ints("output_size")
		lead := planeDims(c, x.Dims(), 1)
		w, places := patchWindow(c, sizes)
		c.Require(x.Dim(lead-1) > 0 && x.Dim(lead) == hlo.Product(places) && !x.DType().IsInteger(), "it cannot fold %v", x.Type())
		c.NarrowDType = x.DType()
		x = aten.Widened(x).Reshape(slices.Concat(x.Dims()[:lead-1], []int{x.Dim(lead-1) / hlo.Product(w.Sizes)}, w.Sizes, places)...)
		for d, size := range sizes {
			sum := x.Const(0)
			for tap := range w.Sizes[d] {
				low := tap*w.Dilations[d] - w.Low[d]
				sum = sum.Add(zeroPadded(x.At(lead, tap), lead+1, low, size-low-(places[d]-1)*w.Strides[d]-1, w.Strides[d]-1))
			}
			x = sum
		}
		return x
	})

	aten.Register("pixel_shuffle", func(c *aten.Call) hlo.Value {
		factor := c.Int("upscale_factor")
		x, batch, channels, height, width := imagesOf(c, factor)
		channels /= factor * factor
		return x.Reshape(hlo.Product(batch), channels, factor, factor, height, width).Transpose(0, 1, 4, 2, 5, 3).
			Reshape(append(batch, channels, height*factor, width*factor)...)
	})
	aten.Register("pixel_unshuffle", func(c *aten.Call) hlo.Value {
		factor := c.Int("downscale_factor")
		x, batch, channels, height, width := imagesOf(c, factor)
		c.Require(height%factor == 0 && width%factor == 0, "the factor does not divide the image")
		return x.Reshape(hlo.Product(batch), channels, height/factor, factor, width/factor, factor).Transpose(0, 1, 3, 5, 2, 4).
			Reshape(append(batch, channels*factor*factor, height/factor, width/factor)...)
	})
	aten.Register("channel_shuffle", func(c *aten.Call) hlo.Value {
		c.FormatLike(0, "self")
		x, groups := c.Tensor("self"), c.Int("groups")
		c.Require(x.Rank() > 2 && groups > 0 && x.Dim(1)%groups == 0, "%v has no %d groups of channels", x.Type(), groups)
		return x.Reshape(append([]int{x.Dim(0), groups, x.Dim(1) / groups}, x.Dims()[2:]...)...).MoveDim(1, 2).Reshape(x.Dims()...)
	})
}

func imagesOf(c *aten.Call, factor int) (x hlo.Value, batch []int, channels, height, width int) {
	x = c.Tensor("self")
	lead := x.Rank() - 3
	c.Require(lead >= 0 && factor > 0, "%v cannot be shuffled by %d", x.Type(), factor)
	c.FormatLike(0, "self")
	return x, slices.Clone(x.Dims()[:lead]), x.Dim(lead), x.Dim(lead + 1), x.Dim(lead + 2)
}

func patchWindow(c *aten.Call, image []int) (w hlo.Window, places []int) {
	w = hlo.Window{Sizes: c.Ints("kernel_size"), Strides: c.Ints("stride"), Dilations: c.Ints("dilation"), Low: c.Ints("padding"), High: c.Ints("padding")}
	places = w.Places(image)
	c.Require(len(image) == 2 && slices.Min(w.Low) >= 0 && slices.Min(places) > 0, "the window does not fit the image")
	return w, places
}

// patches replaces the last dimensions of x by those of the window, then those of its places.
func patches(x hlo.Value, w hlo.Window) hlo.Value {
	lead := x.Rank() - len(w.Sizes)
	for d, places := range w.Places(x.Dims()[lead:]) {
		dim, taps := lead+2*d, make([]hlo.Value, w.Sizes[d])
		x = zeroPadded(x, dim, w.Low[d], w.High[d], 0)
		for tap := range taps {
			taps[tap] = x.Slice(hlo.With(hlo.Repeat(0, x.Rank()), dim, tap*w.Dilations[d]),
				hlo.With(x.Dims(), dim, places), hlo.With(hlo.Repeat(1, x.Rank()), dim, w.Strides[d]))
		}
		x = hlo.Stack(lead+d, taps...)
	}
	return x
}
