package rules

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("constant_pad_nd", func(c *aten.Call) hlo.Value {
		x := c.Tensor("self")
		low, high := paddingAmounts(c, "pad", x.Rank())
		for d, size := range x.Dims() {
			c.Require(size+min(low[d], 0)+min(high[d], 0) >= 0, "the padding removes more than there is")
		}
		c.FormatLike(0, "self")
		if !slices.ContainsFunc(c.Ints("pad"), func(amount int) bool { return amount > 0 }) {
			cropped := c.View("self").Clone()
			for d := range cropped.Sizes {
				cropped.Sizes[d] += low[d] + high[d]
			}
			c.LayOut(0, func([]int) []int { return aten.StridesLike(&cropped) })
			return x.Pad(0, low, high, nil)
		}
		return x.Pad(c.Scalar("value", x.DType()), low, high, nil)
	})

	for rank := 1; rank <= 3; rank++ {
		for name, reflects := range map[string]bool{"reflection": true, "replication": false} {
			name = fmt.Sprintf("%s_pad%dd", name, rank)
			aten.Register(name, func(c *aten.Call) hlo.Value {
				x := c.Tensor("self")
				for _, b := range bordersOf(c, rank, reflects) {
					x = b.extended(x)
				}
				return x
			})
			aten.Register(name+"_backward", func(c *aten.Call) hlo.Value {
				grad := c.OpMath("grad_output")
				for _, b := range bordersOf(c, rank, reflects) {
					c.Require(grad.Dim(b.dim) == b.low+b.size+b.high, "the gradient does not match the output")
					grad = b.folded(grad)
				}
				c.Require(slices.Equal(grad.Dims(), c.View("self").Sizes), "the gradient does not match the output")
				return grad
			})
		}
	}
}

// paddingAmounts reads pairs of amounts that start at the last dimension.
func paddingAmounts(c *aten.Call, name string, rank int) (low, high []int) {
	pairs := c.Ints(name)
	c.Require(len(pairs)%2 == 0 && len(pairs) <= 2*rank, "%s cannot have %d entries", name, len(pairs))
	low, high = make([]int, rank), make([]int, rank)
	for i := range len(pairs) / 2 {
		low[rank-1-i], high[rank-1-i] = pairs[2*i], pairs[2*i+1]
	}
	return low, high
}

// border pads one dimension with its own elements. Negative amounts crop after the other end has grown.
type border struct {
	dim, size, low, high int
	reflects             bool
}

func bordersOf(c *aten.Call, rank int, reflects bool) (borders []border) {
	self := c.View("self")
	lead := planeDims(c, self.Sizes, rank)
	c.Require(len(c.Ints("padding")) == 2*rank && self.Sizes[lead-1] > 0 && self.DType != hlo.Bool, "it cannot pad %v", self.Type())
	c.FormatLike(0, "self")
	low, high := paddingAmounts(c, "padding", len(self.Sizes))
	for d := lead; d < len(self.Sizes); d++ {
		b := border{d, self.Sizes[d], low[d], high[d], reflects}
		c.Require(b.low+b.size+b.high > 0 && (!reflects || max(b.low, b.high) < b.size), "the padding does not fit dimension %d", d)
		borders = append(borders, b)
	}
	return borders
}

func (b border) extended(x hlo.Value) hlo.Value {
	margin := func(edge, mirrored, count int) hlo.Value {
		if b.reflects {
			return x.Narrow(b.dim, mirrored, count).Reverse(b.dim)
		}
		return x.Narrow(b.dim, edge, 1).BroadcastTo(hlo.With(x.Dims(), b.dim, count))
	}
	low, high := max(b.low, 0), max(b.high, 0)
	whole := hlo.Concat(b.dim, margin(0, 1, low), x, margin(b.size-1, b.size-1-high, high))
	return whole.Narrow(b.dim, low-b.low, b.low+b.size+b.high)
}

// folded adds the gradient of each margin to the elements that it was copied from.
func (b border) folded(grad hlo.Value) hlo.Value {
	low, high := max(b.low, 0), max(b.high, 0)
	whole := zeroPadded(grad, b.dim, low-b.low, high-b.high, 0)
	source := func(margin hlo.Value, edge, mirrored int) hlo.Value {
		if b.reflects {
			return zeroPadded(margin.Reverse(b.dim), b.dim, mirrored, b.size-mirrored-margin.Dim(b.dim), 0)
		}
		return zeroPadded(margin.Sum(b.dim).Unsqueeze(b.dim), b.dim, edge, b.size-1-edge, 0)
	}
	return whole.Narrow(b.dim, low, b.size).
		Add(source(whole.Narrow(b.dim, 0, low), 0, 1)).
		Add(source(whole.Narrow(b.dim, low+b.size, high), b.size-1, b.size-1-high))
}
