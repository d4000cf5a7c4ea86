package tape

import (
	"sync/atomic"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// Cell is a buffer that a queued launch may have yet to produce. Buffer and Err may be read once
// that launch has been issued.
type Cell struct {
	// Type is larger than that of the value if it is padded. The true elements are in the leading corner.
	Type   hlo.Type
	Buffer pjrt.Buffer
	// Err is the failure that kept the buffer from being computed.
	Err error
	// Made is the call that fills the cell. That may turn out to be void after later launches have run on the buffer.
	Made Stamp
	// IsRestored says that the call is void, but has left in the buffer what it was to overwrite.
	IsRestored atomic.Bool
	// IsTaken says that a launch has been donated the buffer.
	IsTaken atomic.Bool
	// holders counts the Value, and the launches and reads that use the cell.
	holders atomic.Int32

	// The rest needs the recording lock. IsSkipped marks a cell that a dry run has not filled.
	IsSkipped bool
	// IsFromHost marks a cell that the host has filled, until a launch takes it. HostCopy may hold its bytes meanwhile.
	IsFromHost bool
	HostCopy   []byte
	// HeldBackBy is the thread whose open transaction uses the cell, and has not been issued.
	HeldBackBy *Thread
	// IsVacated says that no value has the cell any more. Uses counts the launches and the writes that have been given it.
	IsVacated bool
	Uses      int32
	Mark      Mark
	memory    *Memory
}

// Mark is what package schedule has noted of a cell, in the last window that had it.
type Mark struct {
	Window       int
	Number, Uses int32
	IsDonated    bool
}

// Use is Hold for a launch that takes the cell, or a write that may give it back. It needs the recording lock.
func (c *Cell) Use() *Cell {
	c.Uses++
	return c.Hold()
}

// IsVoid reports whether the cell's call is known to be void.
func (c *Cell) IsVoid() bool { return c.Made.IsVoid() && !c.IsRestored.Load() }

// Refusal returns the error for a read of a void cell.
func (c *Cell) Refusal() error {
	c.Made.Span.Meet()
	return c.Made.Span.Failure().ofValue()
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

// Memory counts the bytes in the cells of one device's values. It follows the order of recording,
// so it never depends on timing.
type Memory struct {
	Held, Peak int
	// Allocated is the sum of all that has ever been held. What takes a donor's memory adds nothing.
	Allocated int
	// InStorages is what PyTorch has allocated, whether or not it has been computed.
	InStorages int
	// InPasses is the part of that which was allocated within forward and backward passes.
	InPasses int
	// Dropped counts the values that are.
	Dropped int
	// Tiled, if set, gives the size of an array on a device that pads it to whole tiles.
	Tiled func(hlo.Type) int
	// InHostCopies is the size of the copies that cells keep.
	InHostCopies int
	// Watch, if set, is told of each cell that comes to be held, and of each that ceases to be.
	Watch func(c *Cell, isHeld bool)
}

// SizeOf returns the memory that the device takes for an array.
func (m *Memory) SizeOf(t hlo.Type) int {
	if m.Tiled != nil {
		return m.Tiled(t)
	}
	return t.Bytes()
}

// Occupy gives a value a new cell.
func (m *Memory) Occupy(v *Value, c *Cell) {
	m.Allocated, c.Made = m.Allocated+m.SizeOf(c.Type), v.Made
	m.hold(v, c)
}

// Revive is Retain for a value that may have had no users, given a cell that holds its elements.
func (m *Memory) Revive(v *Value, c *Cell) {
	if v.users == 0 {
		m.hold(v, c)
	}
	v.Retain()
}

func (m *Memory) hold(v *Value, c *Cell) {
	v.Cell, c.memory, c.IsVacated, m.Held = c.Hold(), m, false, m.Held+m.SizeOf(c.Type)
	if m.Watch != nil {
		m.Watch(c, true)
	}
}

// NotePeak takes what is held now into account.
func (m *Memory) NotePeak() { m.Peak = max(m.Peak, m.Held) }

// Vacate ends the value's hold.
func (c *Cell) Vacate() {
	c.memory.Held, c.IsVacated = c.memory.Held-c.memory.SizeOf(c.Type), true
	if c.memory.Watch != nil {
		c.memory.Watch(c, false)
	}
	c.Age()
	c.Release()
}

// Age forgets that the host has filled the cell.
func (c *Cell) Age() {
	c.memory.InHostCopies -= len(c.HostCopy)
	c.IsFromHost, c.HostCopy = false, nil
}
