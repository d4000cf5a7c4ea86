package tensor

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// View is a PyTorch tensor: sizes, strides and an offset, in elements, into a storage.
//
// A key leaves out the storage and the offset, which a kernel gets at run time. So whatever is built
// for a key is shown only the view's Layout.
type View struct {
	Storage        *Storage `key:"-"`
	DType          hlo.DType
	Sizes, Strides []int
	Offset         int `key:"-"`
	// Conj and Neg are PyTorch's lazy conjugation and negation.
	Conj, Neg bool
}

// Type returns the type of the view's elements as one array. It shares Sizes.
func (v *View) Type() hlo.Type { return hlo.Type{DType: v.DType, Dims: v.Sizes} }

func (v *View) IsEmpty() bool { return slices.Contains(v.Sizes, 0) }

// Clone returns a view that shares no list with v.
func (v *View) Clone() View {
	clone := *v
	clone.Sizes, clone.Strides = slices.Clone(v.Sizes), slices.Clone(v.Strides)
	return clone
}

// Layout returns a Clone with no storage and no offset.
func (v *View) Layout() View {
	layout := v.Clone()
	layout.Storage, layout.Offset = nil, 0
	return layout
}

// Span returns how many elements of the storage lie from the view's first to its last.
func (v *View) Span() int {
	if v.IsEmpty() {
		return 0
	}
	span := 1
	for d, size := range v.Sizes {
		span += (size - 1) * v.Strides[d]
	}
	return span
}

// CheckBounds fails for a view whose storage was shrunk under it.
func (v *View) CheckBounds() error {
	if end := (v.Offset + v.Span()) * v.DType.Size(); end > v.Storage.bytes && !v.IsEmpty() {
		return fault.New(fault.Runtime, "a tensor of size %v needs %d bytes of storage, but its storage has %d", v.Sizes, end, v.Storage.bytes)
	}
	return nil
}

// Repeats reports whether the view is expanded, so that several of its elements are one in memory.
func (v *View) Repeats() bool {
	for d, size := range v.Sizes {
		if size > 1 && v.Strides[d] == 0 {
			return !v.IsEmpty()
		}
	}
	return false
}

// Order returns the dimensions from the outermost in memory to the innermost.
func (v *View) Order() []int {
	order := hlo.Range(0, len(v.Sizes))
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(v.Strides[b], v.Strides[a]) })
	return order
}

// IsDenseIn reports whether the view has no gap or overlap, with its dimensions in the given order.
func (v *View) IsDenseIn(order []int) bool {
	next := 1
	for _, d := range slices.Backward(order) {
		if v.Sizes[d] != 1 && v.Strides[d] != next {
			return false
		}
		next *= v.Sizes[d]
	}
	return true
}

// IsDense is PyTorch's is_non_overlapping_and_dense.
func (v *View) IsDense() bool { return v.IsEmpty() || v.IsDenseIn(v.Order()) }

// IsContiguous is PyTorch's is_contiguous.
func (v *View) IsContiguous() bool {
	next := 1
	for d, size := range slices.Backward(v.Sizes) {
		if size != 1 && v.Strides[d] != next {
			return v.IsEmpty()
		}
		next *= size
	}
	return true
}

// isWhole reports whether the view is its whole storage, in order.
func (v *View) isWhole() bool {
	return v.Offset == 0 && !v.Conj && !v.Neg && v.Type().Bytes() == v.Storage.bytes && v.IsContiguous()
}

// DenseStrides returns the strides of a new tensor whose dimensions lie in the given order.
func DenseStrides(sizes, order []int) []int {
	strides, next := make([]int, len(sizes)), 1
	for _, d := range slices.Backward(order) {
		strides[d] = next
		next *= max(sizes[d], 1)
	}
	return strides
}

// ContiguousStrides returns the strides of a new row-major tensor.
func ContiguousStrides(sizes []int) []int { return DenseStrides(sizes, hlo.Range(0, len(sizes))) }
