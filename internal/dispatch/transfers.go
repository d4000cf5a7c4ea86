package dispatch

import (
	"cmp"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/tensor"
)

const maxPlaceholderReads = 2048

// transfers follows the copies to the host. It needs no lock.
type transfers struct {
	// placeholderReads counts those of a dry run since the last optimizer step.
	placeholderReads atomic.Int32
}

// notePlaceholder fails once a dry run seems to wait for a value that will never come.
func (t *transfers) notePlaceholder() error {
	if t.placeholderReads.Add(1) <= maxPlaceholderReads {
		return nil
	}
	t.endStep()
	return fault.New(fault.Runtime, "a dry run has read %d values with no optimizer step between them. Its reads give zeros, "+
		"so a loop that waits for a value, as generate does, would never end: run it without the dry mode", maxPlaceholderReads)
}

func (t *transfers) endStep() { t.placeholderReads.Store(0) }

var uploadKind = graph.NewOpKind("upload", false, false)

// transferred returns the one tensor in a request, if it has any elements.
func (e *Engine) transferred(request *Request) (view tensor.View, ok bool, err error) {
	e.lock.Lock()
	defer e.lock.Unlock()
	e.recorder(request, e.runtime.Devices[request.Device])
	view = e.decoder.reset(request.Words).args()[0].View.Clone()
	err = view.CheckBounds()
	return view, err == nil && !view.IsEmpty(), err
}

func (e *Engine) upload(request *Request, d *device.Device) error {
	view, ok, err := e.transferred(request)
	if !ok {
		return err
	}
	data := request.Data(view.Type().Bytes())
	if request.Trace != 0 {
		e.locked(func() {
			var b graph.KernelBuilder
			e.accessor.Write(&view, &view.Storage.Recorder.Record(b.Kernel(b.Literal(view.Type(), data)), nil, nil)[0])
		})
		return nil
	}
	if err := d.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	store := func(value *graph.Value) {
		d.Stamp(value)
		e.accessor.Write(&view, value)
		d.EndOp(uploadKind)
	}
	isSkipped := false
	e.locked(func() {
		d.Enter(request.Caller)
		if value := d.Placeholder(view.Type()); value != nil {
			isSkipped = true
			store(value)
		}
	})
	if isSkipped {
		return nil
	}
	buffer, err := d.Upload(view.Type(), data)
	if err != nil {
		return err
	}
	e.locked(func() {
		d.Enter(request.Caller)
		value := d.AdoptUpload(view.Type(), data)
		value.Cell().Buffer = buffer
		store(value)
	})
	return nil
}

func (e *Engine) download(request *Request, d *device.Device, reply *Reply) error {
	if request.Trace != 0 {
		return errUntraceable
	}
	view, ok, err := e.transferred(request)
	if !ok {
		return err
	}
	if err := e.noteWait(reply, "a copy to the host"); err != nil {
		return err
	}
	var pending *read
	slicesOnHost := false
	e.locked(func() {
		value := view.Storage.Value()
		d.Enter(request.Caller)
		if !view.SlicesOnHost(e.runtime.Platform == "cpu") {
			value = e.accessor.Read(&view)
		} else {
			slicesOnHost = !view.IsStoredAsIs()
		}
		if value != nil {
			pending = e.beginRead(request, d, value, nil)
		}
	})
	data := request.Data(view.Type().Bytes())
	if !slicesOnHost {
		return e.fetch(request, d, pending, data)
	}
	if pending == nil {
		view.CopyFrom(nil, data)
		return nil
	}
	return e.finishRead(request, d, pending, func() error {
		storage, err := pending.Bytes()
		if err == nil {
			view.CopyFrom(storage, data)
		}
		return err
	})
}

type read struct {
	*device.Read
	cost       explain.Cost
	isReported bool
	// bounds stands for a measure that a dry run has not computed.
	bounds []int
}

// beginRead needs the lock. sizing is the op whose results' sizes are being read, if any.
func (e *Engine) beginRead(request *Request, d *device.Device, value *graph.Value, sizing *op) *read {
	r := &read{Read: d.BeginRead(value)}
	if r.isReported = len(e.observers.reports) > 0; r.isReported {
		cause := "a tensor is copied to the host"
		if sizing != nil {
			cause = "the size of the result of " + sizing.Name + " depends on data"
		} else if value.Type.Elements() == 1 {
			cause = "a number is copied to the host"
		}
		e.observers.report(explain.Event{Kind: explain.Read, Site: request.Site, Cause: cause}, &r.cost)
	}
	return r
}

func (e *Engine) fetch(request *Request, d *device.Device, r *read, data []byte) error {
	return e.finishRead(request, d, r, func() error { return r.CopyTo(data) })
}

// finishRead waits for a read's value, lets the caller take it, and ends the read. It must be called without the lock.
func (e *Engine) finishRead(request *Request, d *device.Device, r *read, take func() error) error {
	defer e.locked(r.End)
	if r.isReported {
		// A report lists compiles by themselves, so a read's time starts once they have ended.
		defer func(start time.Time) { e.observers.waited.Add(int64(time.Since(start))) }(time.Now())
		for !e.AwaitBuilds() {
			if request.Interrupted() {
				return fault.New(fault.Interrupted, "interrupted")
			}
		}
		defer func(start time.Time) { r.cost.Store(int64(time.Since(start))) }(time.Now())
	}
	if err := d.Idle().Wait(request.Interrupted); err != nil {
		return err
	}
	r.Receive()
	if err := cmp.Or(e.await(request, d), e.takeError(request, d)); err != nil {
		return err
	}
	if r.IsPlaceholder() {
		if err := e.transfers.notePlaceholder(); err != nil {
			return err
		}
	}
	return take()
}
