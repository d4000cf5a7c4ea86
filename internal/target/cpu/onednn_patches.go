package cpu

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target/strided"
)

// The library copies a weight to a layout of its own at each call. In a network's last stages the images are
// tiny and the weights large, so that copy costs as much as the arithmetic. There it is cheaper to copy
// each patch of the input into a row of a matrix, and to multiply that with the weight as it lies.

const (
	// A convolution goes this way if each weight is used at most so many times.
	maxUsesOfWeight = 128
	// So does a weight's gradient if an output image has at most so many places, for the library's own kernel
	// works on one row of an image at a time.
	maxPlacesForGradient = 36
	// With fewer output channels, gathering the patches would take longer than multiplying them.
	minPatchChannels = 128
)

// byPatches returns the zero Value unless a matmul of patches is the faster way.
func (k libraryKernels) byPatches(p convolutionParts, input, other hlo.Value) hlo.Value {
	batch, channels, places := p.output[0], p.output[1], hlo.Product(p.output[2:])
	switch {
	case p.weight[0] > 1 || channels < minPatchChannels:
	case p.operation == onednn.Convolution && batch*places <= maxUsesOfWeight:
		patches := p.patches(input)
		product := k.product(patches, other.Reshape(channels, patches.Dim(1)), hlo.Contraction{Left: []int{1}, Right: []int{1}})
		return product.Reshape(batch, places, channels).MoveDim(1, 2).Reshape(p.output...)
	case p.operation == onednn.WeightGradient && places <= maxPlacesForGradient:
		return k.product(other.MoveDim(1, 0).Reshape(channels, batch*places), p.patches(input), hlo.Contraction{Left: []int{1}, Right: []int{0}})
	}
	return hlo.Value{}
}

// patches returns a matrix with a row for each place of each image, and a column for each tap of each channel.
func (p convolutionParts) patches(input hlo.Value) hlo.Value {
	batch, channels, pixels := p.input[0], p.input[1], hlo.Product(p.input[2:])
	places, taps := hlo.Product(p.output[2:]), hlo.Product(p.weight[3:])
	var table []byte
	for place := range places {
		for tap := range taps {
			table = binary.LittleEndian.AppendUint32(table, uint32(p.pixelUnder(place, tap)))
		}
	}
	indices := input.Builder().Literal(hlo.Type{DType: hlo.Int32, Dims: []int{places, taps}}, table)
	images := input.Reshape(batch, channels, pixels).Pad(0, []int{0, 0, 0}, []int{0, 0, 1}, []int{0, 0, 0})
	return barrier(images).Gather([]int{2}, indices).Transpose(2, 0, 3, 1).Reshape(batch*places, channels*taps)
}

// pixelUnder returns the position in an input image that a tap reads. For padding, it is one past the end.
func (p convolutionParts) pixelUnder(place, tap int) (pixel int) {
	for d, distance := range slices.Backward(strided.RowMajor(p.input[2:])) {
		at := place%p.output[d+2]*p.strides[d] + tap%p.weight[d+3]*p.dilations[d] - p.low[d]
		if at < 0 || at >= p.input[d+2] {
			return hlo.Product(p.input[2:])
		}
		pixel, place, tap = pixel+at*distance, place/p.output[d+2], tap/p.weight[d+3]
	}
	return pixel
}
