package stream

import (
	"cmp"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tape"
)

// Read is a copy to the host that is yet to be made. It keeps its value from being donated until End.
type Read struct {
	Type  hlo.Type
	value *tape.Value
	// cell is held apart, since the value may move to one with other padding.
	cell   *tape.Cell
	stream *Stream
	device device.Device
}

// BeginRead launches the work that a value waits for, and that of the present thread, whose failure a read is to raise.
func (s *Stream) BeginRead(v *tape.Value) *Read {
	v.Retain()
	s.ClaimValue(v)
	s.Flush()
	var err error
	if v.IsDropped() {
		s.between(s.own, func() { err = s.restore(s.own, []*tape.Value{v}, 0) })
	}
	cell := cellOf(v, v.Type, err)
	s.issueHeldBack(cell)
	s.backend.Counters.hostReads++
	return &Read{v.Type, v, cell.Hold(), s, s.Device}
}

// Share returns a read of a value that has a cell, for a library that may keep its memory, and may change it.
// So the host forgets what it knows of the elements.
func (s *Stream) Share(v *tape.Value) *Read {
	v.Retain()
	v.Cell.Age()
	v.Bounds = nil
	return &Read{v.Type, v, v.Cell.Hold(), s, s.Device}
}

// Await waits for the value, and gives the thread its error. The methods that take the value need that, and no lock.
func (r *Read) Await(c *Caller) error {
	if err := r.stream.Queue.Idle().Wait(c.Interrupted); err != nil {
		return err
	}
	return cmp.Or(r.stream.Await(c), r.stream.TakeError(c))
}

// IsMadeUp reports whether a dry run gives zeros for the value.
func (r *Read) IsMadeUp() bool { return r.device.MakesUp(r.cell) }

// CopyTo fills data.
func (r *Read) CopyTo(data []byte) error { return r.device.Download(r.cell, r.Type, data) }

// Memory returns the buffer's own bytes, which last until End, or nil if the host cannot read the value there.
func (r *Read) Memory() ([]byte, error) { return r.stream.Queue.HostMemory(r.cell, r.Type) }

// Bytes is Memory where that can be had, and else a copy.
func (r *Read) Bytes() ([]byte, error) {
	// On the CPU backend, a smaller copy costs less than the calls that find the memory.
	const leastReached = 1 << 12
	if r.Type.Bytes() >= leastReached {
		if memory, err := r.Memory(); memory != nil || err != nil {
			return memory, err
		}
	}
	data := make([]byte, r.Type.Bytes())
	return data, r.CopyTo(data)
}

// End needs the lock.
func (r *Read) End() {
	r.cell.Release()
	r.value.Release()
}
