package graph

import (
	"sync/atomic"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// Value is an immutable array: the output of a pending kernel, or the content of a Cell.
type Value struct {
	Type hlo.Type
	// cell is nil until the value's kernel has been cut into a program.
	cell *Cell
	// replaces is the value that this one overwrote or extends, and so may take the memory of.
	replaces *Value
	// bounds is what is known of the elements of an integer array that has a cell, or nil.
	bounds *hlo.Bounds
	// made is the call that made the value.
	made stamp
	// users counts the storages, pending kernels and readers that need the value.
	users int32
	// ref is the value's place in the program being cut, and zero at any other time.
	ref ref
	// thread is that of the sequence in which the value is pending.
	thread int32
	// isWritten says that it has replaced the value of an earlier call, which its storage may get back.
	isWritten bool
	// restores says that it is its storage's old value unchanged, if a check of its kernel fails.
	restores bool
	// isOverwritten marks a pending value that its storage may get back, though nothing else needs it.
	isOverwritten bool
	// IsWeight marks a model's parameter, and what is computed from such alone.
	IsWeight bool
	// IsShared says that another library has the buffer's address. The value must then stay in its cell, so a program
	// that takes it is not padded.
	IsShared bool
}

// Users returns how many storages, pending kernels and readers need the value.
func (v *Value) Users() int { return int(v.users) }

// Cell returns the value's place on the device, or nil while it is pending.
func (v *Value) Cell() *Cell { return v.cell }

// Retain keeps the value from being dropped or donated.
func (v *Value) Retain() { v.users++ }

// MayReplace lets a pending value take the memory of another that nothing else needs by then.
func (v *Value) MayReplace(old *Value) { v.replaces = old }

// Expose forgets what the host knows of a value's elements, since another library may now change them.
func (v *Value) Expose() {
	v.bounds = nil
	v.cell.age()
}

// Release undoes Retain. The last release frees the device memory.
func (v *Value) Release() {
	v.users--
	if v.users == 0 && v.cell != nil {
		v.cell.vacate()
	}
}

// Memory counts the bytes in the cells of one device's values. It follows the order of recording,
// so it never depends on timing.
type Memory struct {
	Held, Peak int
	// Allocated is the sum of all that has ever been held. What takes a donor's memory adds nothing.
	Allocated int
	// InStorages is what PyTorch has allocated, whether or not it has been computed.
	InStorages int
	// Watch, if set, is told of each cell that comes to be held, and of each that ceases to be.
	Watch func(c *Cell, isHeld bool)
	// keptOnHost is the size of the copies that cells keep.
	keptOnHost int
}

// Cell is a buffer that a queued launch may have yet to produce. Buffer and Err may be read once
// that launch has been issued.
type Cell struct {
	// Type is larger than that of the value if it is padded. The true elements are in the leading corner.
	Type   hlo.Type
	Buffer pjrt.Buffer
	// Err is the failure that kept the buffer from being computed.
	Err error
	// IsSkipped marks a cell that a dry run has not filled. Unlike Err, it is known while recording.
	IsSkipped bool
	// made is the call that fills the cell. That may turn out to be void after later launches have run on the buffer.
	made stamp
	// isRestored says that the call is void, but has left in the buffer what it was to overwrite.
	isRestored atomic.Bool
	// isTaken says that a launch has been donated the buffer.
	isTaken atomic.Bool
	// heldBackBy is the journal of a step that uses the cell and has not been issued. It needs the recording lock.
	heldBackBy *journal
	// holders counts the Value, and the launches and reads that use the cell.
	holders atomic.Int32
	// isFromHost marks a cell that the host has filled, until a launch takes it. kept may hold its bytes meanwhile.
	isFromHost bool
	kept       []byte
	memory     *Memory
}

// newCell returns a cell that is held once, for its value.
func (m *Memory) newCell(t hlo.Type) *Cell { return m.occupy(new(Cell), t) }

// occupy is newCell for a zero Cell that the caller has allocated.
func (m *Memory) occupy(c *Cell, t hlo.Type) *Cell {
	c.Type = t
	m.Allocated += t.Bytes()
	return m.hold(c)
}

// hold counts a cell as a value's.
func (m *Memory) hold(c *Cell) *Cell {
	c.memory = m
	m.Held += c.Type.Bytes()
	if m.Watch != nil {
		m.Watch(c, true)
	}
	return c.Hold()
}

func (m *Memory) notePeak() { m.Peak = max(m.Peak, m.Held) }

// vacate ends the value's hold.
func (c *Cell) vacate() {
	c.memory.Held -= c.Type.Bytes()
	if c.memory.Watch != nil {
		c.memory.Watch(c, false)
	}
	c.age()
	c.Release()
}

// Hold keeps the buffer alive, and returns the cell.
func (c *Cell) Hold() *Cell {
	c.holders.Add(1)
	return c
}

// Holders returns how many holds there are. Those of launches end with them, so the count depends on timing.
func (c *Cell) Holders() int { return int(c.holders.Load()) }

// Release undoes Hold. The last one frees the buffer.
func (c *Cell) Release() {
	if c.holders.Add(-1) == 0 {
		c.Buffer.Destroy()
	}
}
