package device

import (
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// Read is a copy to the host that is yet to be made.
type Read struct {
	Type  hlo.Type
	value *graph.Value
	// cell is held apart, since the value may move to one with other padding.
	cell   *graph.Cell
	device *Device
	// parcel, if set, holds the value and the verdicts of the carried jobs. received is the value that it has brought.
	parcel   *graph.Cell
	carried  []*job
	received []byte
}

// BeginRead launches the work that a value waits for, and keeps it from being donated until End.
func (d *Device) BeginRead(v *graph.Value) *Read {
	v.Retain()
	d.FlushFor(v)
	r := &Read{Type: v.Type, value: v, cell: v.Cell().Hold(), device: d}
	if graph.FitsInParcel(r.cell) {
		if jobs, verdicts := d.queue.unread(func(jobs []*job) bool { return len(jobs) <= maxCarried }); jobs != nil {
			r.carried, r.parcel = jobs, d.Parcel(r.cell, verdicts)
		}
	}
	d.runtime.Counters.hostReads++
	d.runtime.Shaper.EndStep()
	return r
}

// Share returns a read of a value that has a cell, for a library that may keep its memory, and may change it.
func (d *Device) Share(v *graph.Value) *Read {
	v.Retain()
	v.Expose()
	return &Read{Type: v.Type, value: v, cell: v.Cell().Hold(), device: d}
}

// Receive brings the verdicts that travel with the value. It needs the same fence as CopyTo. If it fails, each
// is read by itself later, and that reports why.
func (r *Read) Receive() {
	if r.parcel == nil {
		return
	}
	data := make([]byte, r.parcel.Type.Bytes())
	if download(r.parcel, r.parcel.Type, data) == nil {
		var verdicts []byte
		r.received, verdicts = graph.OpenParcel(r.Type.DType, data)
		r.device.queue.deliver(r.carried, verdicts)
	}
}

// IsPlaceholder reports whether a dry run gives zeros for the value. It needs the same fence as CopyTo.
func (r *Read) IsPlaceholder() bool {
	return r.device.runtime.IsDry && r.cell.IsSkipped
}

// CopyTo fills data. It needs no lock, but a fence after BeginRead must have been passed, and the device judged.
func (r *Read) CopyTo(data []byte) error {
	switch {
	case r.IsPlaceholder():
		clear(data)
	case r.cell.IsVoid():
		return r.cell.Refusal()
	case r.received != nil:
		copy(data, r.received)
	default:
		if err := r.device.queue.repayFor(r.cell); err != nil {
			return err
		}
		return download(r.cell, r.Type, data)
	}
	return nil
}

// Memory returns the buffer's own bytes, which last until End, or nil if the host cannot read the value there.
// It needs what CopyTo does.
func (r *Read) Memory() ([]byte, error) {
	c := r.cell
	if err := r.device.queue.repayFor(c); err != nil {
		return nil, err
	}
	if r.device.runtime.Platform != "cpu" || c.IsSkipped || c.IsVoid() || c.Err != nil || !c.Type.Equal(r.Type) {
		return nil, nil
	}
	memory, err := c.Buffer.HostMemory(r.Type.Bytes())
	return memory, classify(err)
}

// Bytes is Memory where that can be had, and else a copy.
func (r *Read) Bytes() ([]byte, error) {
	// A small copy costs less than the calls that find the memory.
	const leastReached = 1 << 12
	if r.Type.Bytes() >= leastReached {
		if memory, err := r.Memory(); memory != nil || err != nil {
			return memory, err
		}
	}
	data := make([]byte, r.Type.Bytes())
	return data, r.CopyTo(data)
}

func (r *Read) End() {
	if r.parcel != nil {
		r.parcel.Release()
	}
	r.cell.Release()
	r.value.Release()
}
