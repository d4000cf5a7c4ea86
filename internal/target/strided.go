package target

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// strided is an array as a view of a row-major buffer. A library can read that buffer in place, which
// spares the transposes and broadcasts that XLA would make for it.
type strided struct {
	buffer         hlo.Value
	sizes, strides []int
}

func rowMajorStrides(sizes []int) []int {
	strides := make([]int, len(sizes))
	for d := range sizes {
		strides[d] = hlo.Product(sizes[d+1:])
	}
	return strides
}

// materialised has XLA make x, and views all of it.
func materialised(x hlo.Value) strided { return strided{x, x.Dims(), rowMajorStrides(x.Dims())} }

// stridedOf looks through the transposes, broadcasts and reshapes that made x.
func stridedOf(x hlo.Value) strided {
	switch producer, sources := x.Producer(); producer.Name() {
	case "stablehlo.transpose":
		return stridedOf(sources[0]).permuted(producer.Dimensions())
	case "stablehlo.broadcast_in_dim":
		source, strides := stridedOf(sources[0]), make([]int, x.Rank())
		for i, d := range producer.Dimensions() {
			if source.sizes[i] > 1 {
				strides[d] = source.strides[i]
			}
		}
		return strided{source.buffer, x.Dims(), strides}
	case "stablehlo.reshape":
		if view, ok := stridedOf(sources[0]).reshaped(x.Dims()); ok {
			return view
		}
	}
	return materialised(x)
}

func (s strided) permuted(order []int) strided {
	return strided{s.buffer, hlo.Pick(s.sizes, order), hlo.Pick(s.strides, order)}
}

// reshaped gives the view other sizes, unless that would join dimensions that are not evenly spaced.
func (s strided) reshaped(sizes []int) (_ strided, ok bool) {
	strides := make([]int, len(sizes))
	// run counts the evenly spaced elements that have been taken from s, and not yet given out.
	from, run, stride := len(s.sizes), 1, 1
	for d, size := range slices.Backward(sizes) {
		for run%size != 0 {
			from--
			if run == 1 {
				stride = s.strides[from]
			} else if s.sizes[from] > 1 && s.strides[from] != run*stride {
				return s, false
			}
			run *= s.sizes[from]
		}
		strides[d], stride, run = stride, stride*size, run/size
	}
	return strided{s.buffer, sizes, strides}, true
}

// repeats reports whether several elements of the view are one in the buffer.
func (s strided) repeats() bool {
	for d, size := range s.sizes {
		if size > 1 && s.strides[d] == 0 {
			return true
		}
	}
	return false
}
