package tape

import "torchtpu-go/internal/hlo"

// Value is an immutable array: the output of a pending node, or the content of a Cell.
type Value struct {
	Type hlo.Type
	// Cell is nil while the value is pending. That of one which is dead or dropped has been vacated.
	Cell *Cell
	// Replaces is the value that a pending one overwrote or extends, and so may take the memory of.
	Replaces *Value
	// Bounds is what is known of the elements of an integer array, or nil.
	Bounds *hlo.Bounds
	// Made is the call that made the value, and born the time of that by the clock of Steps.
	Made Stamp
	born int
	// pendingOn is the thread that recorded it, until it is cut.
	pendingOn *Thread
	// dropped is set while the value is needed, but has given up its cell.
	dropped *dropped
	// users counts the storages, pending nodes, writes, readers and dropped values that need the value. Of those,
	// storages counts the first kind, and pins the last.
	users, storages, pins int32
	// id is the value's number in the latest Work that has had it.
	id int32
	// Edges counts those that lead to a parameter in autograd's graphs, as of its last use. It is zero if that was not recorded.
	Edges int32
	// isWritten says that it has replaced the value of an earlier call, which its storage may get back.
	isWritten            bool
	isUpload, isAppended bool
	// IsRestoring says that it is its storage's old value unchanged, if a check of its kernel fails.
	IsRestoring bool
	// IsParameter marks the value of a leaf tensor that needs a gradient.
	IsParameter bool
	// IsShared says that another library has the buffer's address. The value must then stay in its cell, so a program
	// that takes it is not padded.
	IsShared bool
	// IsVolatile says that it has once been shared, so its elements may not be those that were computed.
	IsVolatile bool
	// isGathered says that it follows from an all-gather alone, as a sharded model's weights do.
	isGathered bool
	// isOverwritten says that a write has replaced it, and isUsedInBackward that a backward pass has taken it.
	isOverwritten, isUsedInBackward bool
}

// Users returns how many need the value.
func (v *Value) Users() int { return int(v.users) }

// IsPending reports whether a node on a tape is to compute the value.
func (v *Value) IsPending() bool { return v.pendingOn != nil }

// Retain keeps the value from being dropped or donated.
func (v *Value) Retain() { v.users++ }

// Release undoes Retain. The last release frees the device memory.
func (v *Value) Release() {
	switch v.users--; {
	case v.users != 0 || v.Cell == nil:
	case v.dropped != nil:
		v.Undrop()
	default:
		v.Cell.Vacate()
	}
}
