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
	// replaces is the value that this one overwrote in its storage, and so may take the memory of.
	replaces *Value
	// users counts the storages, pending kernels and readers that need the value.
	users int32
	// ref is the value's place in the program being cut, and zero at any other time.
	ref ref
}

// OnDevice wraps a buffer in a Value, which then owns it.
func OnDevice(t hlo.Type, buffer pjrt.Buffer) *Value {
	v := &Value{Type: t, cell: &Cell{Buffer: buffer}}
	v.cell.holders.Store(1)
	return v
}

// Cell returns the value's place on the device, or nil while it is pending.
func (v *Value) Cell() *Cell { return v.cell }

// Retain keeps the value from being dropped or donated.
func (v *Value) Retain() { v.users++ }

// Release undoes Retain. The last release frees the device memory.
func (v *Value) Release() {
	if v.users--; v.users == 0 && v.cell != nil {
		v.cell.Release()
	}
}

// Cell is a buffer that a queued launch may have yet to produce. Its fields may be read once that
// launch has been issued.
type Cell struct {
	Buffer pjrt.Buffer
	// Err is the failure that kept the buffer from being computed.
	Err error
	// holders counts the Value, and the launches that read or write the cell.
	holders atomic.Int32
}

// Release drops one hold on the cell. The last one frees its buffer.
func (c *Cell) Release() {
	if c.holders.Add(-1) == 0 {
		c.Buffer.Destroy()
	}
}
