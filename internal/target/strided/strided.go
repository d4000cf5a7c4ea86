// Package strided sees an array as a view of the buffer that it was made from.
package strided

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// View is an array as a view of a row-major buffer. A library can read that buffer in place, which
// spares the transposes and broadcasts that XLA would make for it.
type View struct {
	Buffer         hlo.Value
	Sizes, Strides []int
}

// RowMajor returns the strides of an array whose last dimension varies fastest.
func RowMajor(sizes []int) []int {
	strides := make([]int, len(sizes))
	for d := range sizes {
		strides[d] = hlo.Product(sizes[d+1:])
	}
	return strides
}

// Materialised has XLA make x, and views all of it.
func Materialised(x hlo.Value) View { return View{x, x.Dims(), RowMajor(x.Dims())} }

// Of looks through the transposes, broadcasts and reshapes that made x.
func Of(x hlo.Value) View {
	switch producer, sources := x.Producer(); producer.Name() {
	case "stablehlo.transpose":
		return Of(sources[0]).Permuted(producer.Dimensions())
	case "stablehlo.broadcast_in_dim":
		source, strides := Of(sources[0]), make([]int, x.Rank())
		for i, d := range producer.Dimensions() {
			if source.Sizes[i] > 1 {
				strides[d] = source.Strides[i]
			}
		}
		return View{source.Buffer, x.Dims(), strides}
	case "stablehlo.reshape":
		if view, ok := Of(sources[0]).Reshaped(x.Dims()); ok {
			return view
		}
	}
	return Materialised(x)
}

// Permuted puts the dimensions in another order.
func (s View) Permuted(order []int) View {
	return View{s.Buffer, hlo.Pick(s.Sizes, order), hlo.Pick(s.Strides, order)}
}

// Reshaped gives the view other sizes, unless that would join dimensions that are not evenly spaced.
func (s View) Reshaped(sizes []int) (_ View, ok bool) {
	strides := make([]int, len(sizes))
	// run counts the evenly spaced elements that have been taken from s, and not yet given out.
	from, run, stride := len(s.Sizes), 1, 1
	for d, size := range slices.Backward(sizes) {
		for run%size != 0 {
			from--
			if run == 1 {
				stride = s.Strides[from]
			} else if s.Sizes[from] > 1 && s.Strides[from] != run*stride {
				return s, false
			}
			run *= s.Sizes[from]
		}
		strides[d], stride, run = stride, stride*size, run/size
	}
	return View{s.Buffer, sizes, strides}, true
}

// Repeats reports whether several elements of the view are one in the buffer.
func (s View) Repeats() bool {
	for d, size := range s.Sizes {
		if size > 1 && s.Strides[d] == 0 {
			return true
		}
	}
	return false
}
