package tensor

import "slices"

// Overlap says how two views of one storage share memory.
type Overlap int

const (
	// Apart includes views with gaps, about which PyTorch does not ask either.
	Apart Overlap = iota
	Partial
	Full
)

// Overlap is PyTorch's get_overlap_status, for views of one storage.
func (v *View) Overlap(other *View) Overlap {
	if v.IsEmpty() || other.IsEmpty() {
		return Apart
	}
	begin, otherBegin := v.Offset*v.DType.Size(), other.Offset*other.DType.Size()
	end, otherEnd := begin+v.Type().Bytes(), otherBegin+other.Type().Bytes()
	switch {
	case begin == otherBegin && end == otherEnd && slices.Equal(v.Strides, other.Strides):
		return Full
	case begin < otherEnd && otherBegin < end && v.IsDense() && other.IsDense():
		return Partial
	}
	return Apart
}
