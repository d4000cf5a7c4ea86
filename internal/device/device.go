package device

import (
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// Device is one device of a Runtime, with its pending and queued work.
type Device struct {
	Hardware pjrt.Device
	Recorder graph.Recorder
	runtime  *Runtime
	queue    *queue
}

// EndOp marks the end of an op, and launches a program if one is due.
func (d *Device) EndOp(op graph.OpKind) { d.submit(d.Recorder.EndOp(op)) }

// Flush launches all pending work.
func (d *Device) Flush() { d.submit(d.Recorder.Flush()) }

func (d *Device) submit(launch *graph.Launch) {
	if launch == nil {
		return
	}
	r := d.runtime
	if r.Observe != nil {
		r.Observe(launch.Program)
	}
	r.Counters.launches++
	d.queue.push(launch, r.executable(launch))
}

// Idle returns the fence after everything that has been launched.
func (d *Device) Idle() Fence { return d.queue.fence(0) }

// Room returns the fence after which the queue is short enough for recording to go on.
func (d *Device) Room() Fence { return d.queue.fence(maxQueued) }

// TakeError returns, once, the first failure of a launch that has ended.
func (d *Device) TakeError() error { return d.queue.takeError() }

// Upload copies row-major data to the device. It needs no lock.
func (d *Device) Upload(t hlo.Type, data []byte) (*graph.Value, error) {
	buffer, err := d.Hardware.Upload(data, t.DType.String(), t.Dims)
	if err != nil {
		return nil, classify(err)
	}
	return graph.OnDevice(t, buffer), nil
}

// Download copies a retained value to data. A fence after its launch must have been passed.
func (d *Device) Download(v *graph.Value, data []byte) error {
	if err := v.Cell().Err; err != nil {
		return err
	}
	return classify(v.Cell().Buffer.Download(data, len(v.Type.Dims)))
}
