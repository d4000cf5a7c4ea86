package tensor

import "slices"

// Slicing a storage of up to these sizes on the host costs less than a program to do it on the device. The first is for
// memory that the host can read where it lies, and the second for memory that must be copied.
const (
	maxReachableSliceBytes = 1 << 20
	maxCopiedSliceBytes    = 1 << 16
)

// SlicesOnHost reports whether a read should take the view's whole storage, and call CopyFrom.
func (v *View) SlicesOnHost(isReachable bool) bool {
	most := maxCopiedSliceBytes
	if value := v.Storage.value; isReachable && value != nil && (value.Cell == nil || value.Cell.Type.Equal(value.Type)) {
		most = maxReachableSliceBytes
	}
	return !v.Conj && !v.Neg && v.Storage.content().Bytes() <= max(most, 2*v.Type().Bytes())
}

// IsStoredAsIs reports whether the bytes of the storage's value are the view's elements in order.
func (v *View) IsStoredAsIs() bool {
	return v.isWhole() && v.Storage.content().Bytes() == v.Storage.bytes
}

// CopyFrom fills data, in row-major order, from the bytes of the view's storage. Bytes beyond those
// given were never written, and read as zeros.
func (v *View) CopyFrom(storage, data []byte) {
	width := v.DType.Size()
	if missing := (v.Offset+v.Span())*width - len(storage); missing > 0 {
		storage = slices.Concat(storage, make([]byte, missing))
	}
	// The trailing dimensions that are contiguous are copied as one run.
	outer, run := len(v.Sizes), 1
	for outer > 0 && (v.Strides[outer-1] == run || v.Sizes[outer-1] == 1) {
		outer--
		run *= v.Sizes[outer]
	}
	var copyDim func(d, offset int)
	copyDim = func(d, offset int) {
		if d == outer {
			data = data[copy(data, storage[offset*width:(offset+run)*width]):]
			return
		}
		for i := range v.Sizes[d] {
			copyDim(d+1, offset+i*v.Strides[d])
		}
	}
	copyDim(0, v.Offset)
}
