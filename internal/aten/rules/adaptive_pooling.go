package rules

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// These pools have windows that are not evenly spaced.
func init() {
	for _, rank := range []int{2, 3} {
		name := fmt.Sprintf("_adaptive_avg_pool%dd", rank)
		aten.Register(name, func(c *aten.Call) hlo.Value {
			formatImageLike(c, rank, 0)
			x := c.RealOpMath("self")
			outputs := c.IntsOf("output_size", rank)
			lead := planeDims(c, x.Dims(), rank)
			if !areMasked(x.Dims()[lead:], outputs) {
				return resampled(x, adaptiveWindows(c, x.Dims(), outputs))
			}
			for d, count := range slices.Backward(outputs) {
				w := maskedWindowsOf(x, lead+d, count)
				x = w.contains.Select(x.Unsqueeze(lead+d), 0).Sum(lead + d + 1).Div(w.lengths.Convert(x.DType()))
			}
			return x
		})
		aten.Register(name+"_backward", func(c *aten.Call) hlo.Value {
			formatImageLike(c, rank, 0)
			grad, dims := pooledGradient(c, rank)
			lead := len(dims) - rank
			outputs := grad.Dims()[lead:]
			if !areMasked(dims[lead:], outputs) {
				return resampledGradient(grad, adaptiveWindows(c, dims, outputs), dims)
			}
			for d, count := range outputs {
				w := maskedWindowsOf(c.Zeros(hlo.Bool, hlo.With(grad.Dims(), lead+d, dims[lead+d])...), lead+d, count)
				grad = w.contains.Select(grad.Div(w.lengths.Convert(grad.DType())).Unsqueeze(lead+d+1), 0).Sum(lead + d)
			}
			return grad
		})

		aten.RegisterN(fmt.Sprintf("adaptive_max_pool%dd", rank), func(c *aten.Call) []hlo.Value {
			formatImageLike(c, rank, 0, 1)
			x := c.RealOpMath("self")
			c.Require(!slices.Contains(x.Dims()[1:], 0), "only the batch may be empty")
			lead := x.Rank() - rank
			located, identities := withPositions(x, rank)
			outputs := c.IntsOf("output_size", rank)
			for d, windows := range adaptiveWindows(c, x.Dims(), outputs) {
				for i, each := range located {
					if areMasked(x.Dims()[lead:], outputs) {
						located[i] = maskedWindowsOf(each, lead+d, outputs[d]).contains.Select(each.Unsqueeze(lead+d), identities[i])
					} else {
						located[i] = windows.read(each, lead+d, identities[i])
					}
				}
				located = hlo.Reduce(located, identities, []int{lead + d + 1}, poolWinner)
			}
			return []hlo.Value{c.Narrowed(located[0]), located[1].Convert(hlo.Int64)}
		})
		aten.RegisterN(fmt.Sprintf("fractional_max_pool%dd", rank), func(c *aten.Call) []hlo.Value { return fractionalMaxPool(c, rank) })
		aten.Register(fmt.Sprintf("adaptive_max_pool%dd_backward", rank), func(c *aten.Call) hlo.Value {
			formatImageLike(c, rank, 0)
			return toWinners(c, rank)
		})
		aten.Register(fmt.Sprintf("fractional_max_pool%dd_backward", rank), func(c *aten.Call) hlo.Value { return toWinners(c, rank) })

		aten.Register(fmt.Sprintf("max_unpool%dd", rank), func(c *aten.Call) hlo.Value {
			formatImageLike(c, rank, 0)
			x, sizes := c.RealOpMath("self"), c.Ints("output_size")
			lead := planeDims(c, x.Dims(), rank)
			c.Require(len(sizes) == rank && !slices.Contains(x.Dims()[1:], 0), "%v cannot be unpooled to %v", x.Type(), sizes)
			if c.Has("stride") {
				c.Require(len(c.Ints("stride")) == rank && len(c.Ints("padding")) == rank && slices.Min(c.Ints("stride")) > 0, "the window is malformed")
			}
			dims := slices.Concat(x.Dims()[:lead], sizes)
			return scatterToPlanes(x, planePositions(c, x, dims, lead), dims, lead, hlo.Replace)
		})
	}
}

// formatImageLike gives results the memory format of self, which the CPU's 3-D kernels do not keep.
func formatImageLike(c *aten.Call, rank int, results ...int) {
	for _, result := range results {
		if rank == 2 {
			c.FormatLike(result, "self")
		}
	}
}

// planeDims returns how many dimensions come before the last rank: channels, and perhaps a batch.
func planeDims(c *aten.Call, dims []int, rank int) int {
	lead := len(dims) - rank
	c.Require((lead == 1 || lead == 2) && !slices.Contains(dims[lead:], 0), "the input cannot have size %v", dims)
	return lead
}

// pooledGradient returns grad_output, and the dimensions of self.
func pooledGradient(c *aten.Call, rank int) (grad hlo.Value, dims []int) {
	grad, dims = c.RealOpMath("grad_output"), c.View("self").Sizes
	lead := planeDims(c, dims, rank)
	c.Require(planeDims(c, grad.Dims(), rank) == lead && slices.Equal(grad.Dims()[:lead], dims[:lead]), "the gradient does not match the input")
	return grad, dims
}

// adaptiveWindows returns, for each of the last dimensions, the map that averages each window.
func adaptiveWindows(c *aten.Call, dims, outputs []int) (maps []resampling) {
	for d, size := range dims[planeDims(c, dims, len(outputs)):] {
		maps = append(maps, tabulate(outputs[d], func(i int) (taps []tap) {
			from, to := i*size/outputs[d], ((i+1)*size+outputs[d]-1)/outputs[d]
			for j := from; j < to; j++ {
				taps = append(taps, tap{j, 1 / float64(to-from)})
			}
			return taps
		}))
	}
	return maps
}

// A table of windows follows from the sizes, so each size would compile. A few uneven windows are masks over their whole dimension
// instead, which costs a pass over the input for each. The bound covers the usual heads of models, and is not tuned.
const mostMaskedWindows = 16

func areMasked(sizes, outputs []int) (areUneven bool) {
	for d, count := range outputs {
		if count < 1 || count > mostMaskedWindows {
			return false
		}
		areUneven = areUneven || sizes[d]%count != 0
	}
	return areUneven
}

// maskedWindows has a dimension of windows before the pooled one. Its lengths broadcast against the pooled array.
type maskedWindows struct{ contains, lengths hlo.Value }

func maskedWindowsOf(x hlo.Value, dim, count int) maskedWindows {
	b, size, dims := x.Builder(), x.Size(dim), slices.Insert(slices.Clone(x.Dims()), dim, count)
	windows := b.Iota(hlo.Int64, []int{count}, 0)
	total := windows.Size(0)
	from, to := windows.Mul(size).Div(total), windows.Add(1).Mul(size).Add(total).Sub(1).Div(total)
	places := b.Iota(hlo.Int64, []int{count, x.Dim(dim)}, 1)
	contains := places.Ge(asColumn(from)).And(places.Lt(asColumn(to)))
	return maskedWindows{contains.BroadcastIn(dims, dim, dim+1), to.Sub(from).BroadcastIn(hlo.With(x.Dims(), dim, count), dim)}
}

// planePositions returns the indices argument: for each of values, a flat position within dims[lead:].
func planePositions(c *aten.Call, values hlo.Value, dims []int, lead int) hlo.Value {
	indices := c.Tensor("indices")
	c.Require(indices.Type().Equal(hlo.Type{DType: hlo.Int64, Dims: values.Dims()}), "indices cannot be %v", indices.Type())
	return checkedIndex(c, indices, c.Zeros(hlo.Bool, hlo.Product(dims[lead:])), 0, fault.Runtime)
}

func toWinners(c *aten.Call, rank int) hlo.Value {
	grad, dims := pooledGradient(c, rank)
	lead := len(dims) - rank
	return scatterToPlanes(grad, planePositions(c, grad, dims, lead), dims, lead, hlo.Value.Add)
}

// fractionalMaxPool spaces the windows of each plane by that plane's own random samples.
func fractionalMaxPool(c *aten.Call, rank int) []hlo.Value {
	x, samples := c.RealOpMath("self"), c.RealOpMath("random_samples")
	kernel, outputs := c.Ints("kernel_size"), c.Ints("output_size")
	c.Require(len(kernel) == rank && len(outputs) == rank && slices.Min(kernel) > 0 && !slices.Contains(x.Dims()[1:], 0), "it cannot pool %v", x.Type())
	result := slices.Concat(x.Dims()[:planeDims(c, x.Dims(), rank)], outputs)
	if x.Rank() == rank+1 {
		x = x.Unsqueeze(0)
	}
	c.Require(samples.Rank() == 3 && samples.Dim(1) == x.Dim(1) && samples.Dim(2) == rank, "random_samples cannot be %v", samples.Type())
	samples = samples.Narrow(0, 0, x.Dim(0))
	// The CPU rounds every step to the input's dtype, and so moves some windows.
	rounded := c.Rounded

	dims := slices.Concat(x.Dims()[:2], outputs, kernel)
	indices, positions := []hlo.Value{c.Iota(hlo.Int32, dims, 0), c.Iota(hlo.Int32, dims, 1)}, c.Zeros(hlo.Int32, dims...)
	for d := range rank {
		// The 3-D kernel wants one more element of room, and the 2-D one takes the width's sample first.
		room, column := x.Dim(d+2)-kernel[d]-outputs[d], d
		if rank == 2 {
			room, column = room+1, 1-d
		}
		c.Require(room >= 0, "the windows do not fit the input")
		sample, place := samples.Narrow(2, column, 1), c.Iota(hlo.Int32, []int{outputs[d]}, 0)
		size := x.Size(d + 2).Convert(hlo.Int32)
		last, gaps := size.Sub(kernel[d]), place.Size(0).Convert(hlo.Int32).Sub(1)
		step := rounded(rounded(last.Convert(x.DType())).Div(rounded(gaps.Max(1).Convert(x.DType()))))
		start := rounded(rounded(sample.Add(place.Convert(x.DType()))).Mul(step)).Convert(hlo.Int32).Sub(rounded(sample.Mul(step)).Convert(hlo.Int32))
		start = place.Eq(gaps).Select(last, start)
		c.Fail(start.Lt(0).Or(start.Gt(last)), fault.Runtime, "a random sample puts a window outside the input")
		index := start.BroadcastIn(dims, 0, 1, d+2).Add(c.Iota(hlo.Int32, dims, rank+d+2))
		indices, positions = append(indices, index), positions.Mul(size).Add(index)
	}
	located := hlo.Reduce([]hlo.Value{x.Gather(x.AllDims(), indices...), positions},
		[]hlo.Value{c.Lowest(x.DType()), c.Greatest(hlo.Int32)}, hlo.Range(rank+2, len(dims)), poolWinner)
	return []hlo.Value{c.Narrowed(located[0]).Reshape(result...), located[1].Convert(hlo.Int64).Reshape(result...)}
}
