package tape

// A value that is needed may give up its cell, if it can be computed again. It then pins the values that it would be
// computed from. Values never change, so no later write can spoil that. Package recompute says which to drop.

// dropped holds what a value has pinned.
type dropped struct {
	needs  []*Value
	memory *Memory
}

// IsDropped reports whether the value has to be computed again before it is used.
func (v *Value) IsDropped() bool { return v.dropped != nil }

// IsResident reports whether the value is needed, and has a cell.
func (v *Value) IsResident() bool { return v.users > 0 && v.Cell != nil && v.dropped == nil }

// MayDrop reports whether nothing counts on a value's own cell, as a write that may be undone does.
func (v *Value) MayDrop() bool {
	return v.IsResident() && !v.isOverwritten && !v.IsRestoring && !v.IsVolatile && !v.IsParameter && !v.Made.IsVoid()
}

// MayPin reports whether a value that has been computed may be kept for the sake of another. To keep gathered
// weights would undo their sharding.
func (v *Value) MayPin() bool { return !v.IsVolatile && !v.isGathered }

// IsOnlyPinned reports whether nothing but dropped values needs the value.
func (v *Value) IsOnlyPinned() bool { return v.users == v.pins }

// IsSpent reports whether a backward pass has had the value, and no pending work needs it. A compiled backward graph
// holds on to all of its inputs until it ends.
func (v *Value) IsSpent() bool { return v.isUsedInBackward && v.users == v.storages+v.pins }

// Needs returns what a dropped value has pinned.
func (v *Value) Needs() []*Value { return v.dropped.needs }

// Drop frees the cell of a value that can be computed from some others. A dead value may be dropped too, just before it is pinned.
func (m *Memory) Drop(v *Value, needs []*Value) {
	for _, needed := range needs {
		needed.pins++
		needed.Retain()
	}
	if v.users > 0 {
		v.Cell.Vacate()
	}
	v.dropped, m.Dropped = &dropped{needs, m}, m.Dropped+1
}

// Undrop ends the pins of a dropped value, which has died or been given a cell again.
func (v *Value) Undrop() {
	d := v.dropped
	v.dropped, d.memory.Dropped = nil, d.memory.Dropped-1
	for _, needed := range d.needs {
		needed.pins--
		needed.Release()
	}
}
