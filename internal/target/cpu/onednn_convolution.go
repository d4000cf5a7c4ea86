package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/strided"
)

const (
	// The library works on channels in blocks of this many, or of a divisor of it.
	channelUnit = 16
	// It copies a tile's images to a layout of its own. Up to this many elements stay in the processor's cache.
	maxTileElements = 1 << 20
)

// convolution hands the library the operation that the instruction was built as. Each of the three can
// express the others, but is fast only for the shapes that it was meant for.
func (k libraryKernels) convolution(in hlo.Instr, x, kernel hlo.Value) hlo.Value {
	c, dims := in.Convolution(), in.Results()[0].Dims
	isPlain := func(steps []int) bool { return slices.Max(steps) == 1 }
	swapped := func(x hlo.Value) hlo.Value { return x.MoveDim(0, 1) }
	switch {
	case x.Rank() > 5:
	case c.Purpose == hlo.Forward && isPlain(c.InputDilations) && c.BatchGroups == 1:
		p := convolutionParts{onednn.Convolution, x.Dims(), grouped(kernel.Dims(), c.FeatureGroups), dims, c.Strides, c.KernelDilations, c.Low}
		return k.convolve(p, x, kernel.Reshape(p.weight...))
	case c.Purpose == hlo.InputGradient && isPlain(c.Strides) && c.BatchGroups == 1:
		weight := unreversed(kernel).Reshape(grouped(kernel.Dims(), c.FeatureGroups)...).MoveDim(1, 2)
		low := make([]int, len(c.Low))
		for d := range low {
			low[d] = (kernel.Dim(d+2)-1)*c.KernelDilations[d] - c.Low[d]
		}
		return k.convolve(convolutionParts{onednn.InputGradient, dims, weight.Dims(), x.Dims(), c.InputDilations, c.KernelDilations, low}, x, weight)
	case c.Purpose == hlo.WeightGradient && isPlain(c.InputDilations) && c.FeatureGroups == 1:
		input, output, weight := swapped(x), swapped(kernel), slices.Concat([]int{dims[1], dims[0]}, dims[2:])
		p := convolutionParts{onednn.WeightGradient, input.Dims(), grouped(weight, c.BatchGroups), output.Dims(), c.KernelDilations, c.Strides, c.Low}
		if gradient := k.convolve(p, input, output); gradient.Exists() {
			return swapped(gradient.Reshape(weight...))
		}
	}
	return hlo.Value{}
}

// grouped divides the first dimension of a weight into [groups, out].
func grouped(dims []int, groups int) []int {
	return append([]int{groups, dims[0] / groups}, dims[1:]...)
}

// unreversed reverses a kernel's taps, which usually undoes what made it.
func unreversed(kernel hlo.Value) hlo.Value {
	taps := kernel.AllDims()[2:]
	if producer, sources := kernel.Producer(); producer.Name() == "stablehlo.reverse" && slices.Equal(producer.Dimensions(), taps) {
		return sources[0]
	}
	return kernel.Reverse(taps...)
}

// convolutionParts describes a convolution in its forward direction, whichever of its arrays is computed.
type convolutionParts struct {
	operation               onednn.Operation
	input, weight, output   []int
	strides, dilations, low []int
}

// window returns the padding with which the input gives exactly the output, if the library allows it.
func (p convolutionParts) window() (w hlo.Window, ok bool) {
	w = hlo.Window{Strides: p.strides, Dilations: p.dilations, Low: p.low, High: make([]int, len(p.low))}
	for d, low := range p.low {
		reach := (p.weight[d+3]-1)*p.dilations[d] + 1
		w.High[d] = (p.output[d+2]-1)*p.strides[d] + reach - p.input[d+2] - low
		if low < 0 || w.High[d] <= -p.strides[d] {
			return w, false
		}
	}
	return w, true
}

// convolve takes the two arrays that the operation reads, and returns the third.
func (k libraryKernels) convolve(p convolutionParts, x, y hlo.Value) hlo.Value {
	if result := k.byPatches(p, x, y); result.Exists() {
		return result
	}
	window, ok := p.window()
	if !ok {
		return hlo.Value{}
	}
	if k.overreads(p, x.DType()) {
		p, x, y = p.withEvenChannels(x, y)
	}
	const input, weight, output = 0, 1, 2
	roles := map[onednn.Operation][3]int{
		onednn.Convolution: {input, weight, output}, onednn.InputGradient: {output, weight, input}, onednn.WeightGradient: {input, output, weight},
	}[p.operation]
	left, right, dims := distinctOf(x), distinctOf(y), [...][]int{p.input, p.weight, p.output}[roles[2]]
	result := strided.View{Sizes: dims, Strides: strided.RowMajor(dims)}
	batch, groups, weights, images := p.input[0], p.weight[0], hlo.Product(p.weight), hlo.Product(p.input)+hlo.Product(p.output)
	threads := k.threadsFor(batch*weights*hlo.Product(p.output[2:]), left, right)

	// Each tile copies all of the array that is not cut, so that should be the smaller one. along and scale
	// are indexed by role.
	var v division
	along, scale := [...]int{0, whole, 0}, [...]int{1, 1, 1}
	switch byBatch := divide(batch, threads*target.CeilDiv(images, threads*maxTileElements), 1); {
	case byBatch.tiles >= threads && byBatch.tiles*weights <= images:
		v = byBatch
	case groups > 1:
		v, along, scale = divide(groups, threads, min(channelUnit, target.CeilDiv(groups, threads))), [...]int{1, 0, 1}, [...]int{p.weight[2], 1, p.weight[1]}
	case p.operation == onednn.InputGradient:
		v, along = divide(p.input[1], threads, channelUnit), [...]int{1, 2, whole}
	default:
		v, along = divide(p.output[1], threads, channelUnit), [...]int{whole, 1, 1}
	}
	tiling := func(s strided.View, role int) onednn.Tiling {
		t := v.tiling(s, along[role], scale[role])
		// The kernels for this layout skip the taps that lie on padding, which in a small image are many.
		if t.Layout = onednn.ChannelsLast; role == weight || p.operation == onednn.WeightGradient {
			t.Layout = onednn.Preferred
		}
		return t
	}
	task := onednn.Task{
		Operation: p.operation, Window: window, Grid: []int{v.tiles}, Threads: min(threads, v.tiles),
		Left: tiling(left, roles[0]), Right: tiling(right, roles[1]), Result: tiling(result, roles[2]),
	}
	if along[roles[2]] != whole || v.tiles == 1 {
		return k.call(task, left, right, dims)
	}
	// Each part of the batch gives a gradient of the whole weight.
	task.Result.Steps[0] = weights
	return k.call(task, left, right, append([]int{v.tiles}, dims...)).Sum(0)
}

// summed returns the dimension of the weight whose channels a convolution or an input's gradient sums over.
func (p convolutionParts) summed() int {
	if p.operation == onednn.InputGradient {
		return 1
	}
	return 2
}

// overreads reports whether the library would read beyond a group's channels. It multiplies those of bfloat16 in pairs.
// An odd one is paired with the first of the next group or pixel, under a weight of zero, and zero times NaN is NaN.
func (k libraryKernels) overreads(p convolutionParts, dtype hlo.DType) bool {
	isDepthwise := p.weight[0] > 1 && p.weight[1] == 1 && p.weight[2] == 1
	return dtype == hlo.BFloat16 && k.takes(dtype) && p.operation != onednn.WeightGradient && !isDepthwise && p.weight[p.summed()]%2 == 1
}

// withEvenChannels adds a channel of zeros to each group of the images that are read, and of the weight.
func (p convolutionParts) withEvenChannels(images, weight hlo.Value) (convolutionParts, hlo.Value, hlo.Value) {
	groups, channels, dims := p.weight[0], p.weight[p.summed()], images.Dims()
	pixels := hlo.Product(dims[2:])
	zeros := images.Builder().Zeros(images.DType(), dims[0]*groups, pixels)
	images = hlo.Concat(1, images.Reshape(dims[0]*groups, channels*pixels), zeros).Reshape(hlo.With(dims, 1, groups*(channels+1))...)
	p.weight = hlo.With(p.weight, p.summed(), channels+1)
	if p.operation == onednn.InputGradient {
		p.output = images.Dims()
	} else {
		p.input = images.Dims()
	}
	return p, images, weight.Resize(p.weight)
}

// distinctOf views x such that no two of its elements are one in the buffer.
func distinctOf(x hlo.Value) strided.View {
	s := strided.Of(x)
	if s.Repeats() {
		return strided.Materialised(x)
	}
	// The stride of a dimension of size one means nothing, but the library still judges it.
	s.Strides = slices.Clone(s.Strides)
	for d, size := range s.Sizes {
		if size == 1 {
			s.Strides[d] = s.Buffer.Type().Elements()
		}
	}
	return s
}
