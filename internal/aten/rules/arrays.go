package rules

import "torchtpu-go/internal/hlo"

// The helpers here serve rules of every family.

func atLeast1D(x hlo.Value) hlo.Value {
	if x.Rank() == 0 {
		return x.Reshape(1)
	}
	return x
}

// splitAt returns the first count positions along dim, and the rest.
func splitAt(x hlo.Value, dim, count int) (head, tail hlo.Value) {
	return x.Narrow(dim, 0, count), x.Narrow(dim, count, x.Dim(dim)-count)
}

// zeroPadded pads or crops one dimension, and puts interior zeros between its elements.
func zeroPadded(x hlo.Value, dim, low, high, interior int) hlo.Value {
	zeros := hlo.Repeat(0, x.Rank())
	return x.Pad(0, hlo.With(zeros, dim, low), hlo.With(zeros, dim, high), hlo.With(zeros, dim, interior))
}

func rolled(x hlo.Value, dim, shift int) hlo.Value {
	size := x.Dim(dim)
	moved := (shift%size + size) % size
	return hlo.Concat(dim, x.Narrow(dim, size-moved, moved), x.Narrow(dim, 0, size-moved))
}

func reciprocal(x hlo.Value) hlo.Value { return x.Const(1).Div(x) }

func anywhere(mask hlo.Value) hlo.Value { return mask.Any(mask.AllDims()...) }
