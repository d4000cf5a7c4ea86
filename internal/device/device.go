package device

import (
	"errors"
	"syscall"

	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// Device is one device of a Runtime, with its pending and queued work.
type Device struct {
	Hardware pjrt.Device
	graph.Recorder
	runtime *Runtime
	queue   *queue
}

var errNotRun = errors.New("this tensor has no values: it was computed or updated in a dry run")

func (d *Device) submit(launch *graph.Launch) {
	r, event := d.runtime, Launched{Launch: launch}
	if launch.Program != nil {
		r.Counters.launches++
		if !r.IsDry {
			event.Entry, event.Compiles = r.executable(launch)
		}
		r.Observe(event)
	}
	if r.IsDry {
		(&job{Launch: launch, err: errNotRun}).settleCells()
		return
	}
	d.queue.push(launch, event.Entry)
}

// Idle returns the fence after everything that has been launched.
func (d *Device) Idle() Fence { return d.queue.fence(0) }

// Room returns the fence after which the queue is short enough for recording to go on.
func (d *Device) Room() Fence { return d.queue.fence(maxQueued) }

// TakeError returns, once, the first failure of a launch that has ended.
func (d *Device) TakeError() error { return d.queue.takeError() }

// Upload copies row-major data to the device. It needs no lock.
func (d *Device) Upload(t hlo.Type, data []byte) (pjrt.Buffer, error) {
	buffer, err := d.Hardware.Upload(data, t.DType.String(), t.Dims)
	return buffer, classify(err)
}

// Read is a copy to the host that is yet to be made.
type Read struct {
	Type  hlo.Type
	value *graph.Value
	// cell is held apart, since the value may move to one with other padding.
	cell  *graph.Cell
	isDry bool
}

// BeginRead launches the work that a value waits for, and keeps it from being donated until End.
func (d *Device) BeginRead(v *graph.Value) *Read {
	if v.Retain(); v.Cell() == nil {
		d.Flush()
	}
	d.runtime.Counters.hostReads++
	d.runtime.Shaper.EndStep()
	return &Read{v.Type, v, v.Cell().Hold(), d.runtime.IsDry}
}

// CopyTo fills data. It needs no lock, but a fence after BeginRead must have been passed.
func (r *Read) CopyTo(data []byte) error {
	if r.isDry && errors.Is(r.cell.Err, errNotRun) {
		clear(data)
		return nil
	}
	return download(r.cell, r.Type, data)
}

func (r *Read) End() {
	r.cell.Release()
	r.value.Release()
}

// MemoryLimit returns the device's memory in bytes, which is the host's if the plugin does not say.
func (d *Device) MemoryLimit() int {
	if limit := d.Hardware.MemoryStats().Limit; limit > 0 {
		return limit
	}
	var host syscall.Sysinfo_t
	_ = syscall.Sysinfo(&host)
	return int(host.Totalram) * int(host.Unit)
}
