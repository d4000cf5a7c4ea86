package session

import (
	"cmp"
	"time"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// transfers serves the copies between the host and a device.
type transfers struct {
	core
	settings  *settings
	observers *observers
	downloads downloads
}

var uploadKind = tape.NewOpKind("upload", false, false)

// viewIn returns the one tensor in a request, if it has any elements, and the device that is to take a copy of it.
func (t *transfers) viewIn(request *wire.Request, d *stream.Stream) (view tensor.View, to device.Device, err error) {
	t.backend.Lock()
	defer t.backend.Unlock()
	t.settings.recorder(request, d)
	view = t.ops.Decode(request).Args()[0].View.Clone()
	if err = view.CheckBounds(); err == nil && !view.IsEmpty() {
		to = d.Device
	}
	return view, to, err
}

func isNonBlocking(request *wire.Request) bool { return request.Words[len(request.Words)-1] != 0 }

func (t *transfers) upload(request *wire.Request, d *stream.Stream) error {
	view, to, err := t.viewIn(request, d)
	if to == nil {
		return err
	}
	cell, data := &tape.Cell{Type: view.Type()}, request.Data(view.Type().Bytes())
	if request.Trace != 0 {
		var b kernel.Builder
		t.backend.Locked(func() {
			t.ops.Accessor.Write(&view, &view.Storage.Tape.Record(b.Kernel(b.Literal(cell.Type, data)), nil, nil)[0])
		})
		return nil
	}
	t.backend.Locked(func() {
		if t.captureOn(d) == nil {
			d.Enter(request.Caller.Caller)
			err = d.MakeRoomForUpload(cell.Type)
		}
	})
	if err == nil && !isNonBlocking(request) {
		err = d.Queue.Room().Wait(request.Interrupted)
	}
	if err != nil {
		return err
	}
	if err := to.Upload(cell, data); err != nil {
		return err
	}
	t.backend.Lock()
	defer t.backend.Unlock()
	if c := t.captureOn(d); c != nil {
		t.ops.Accessor.Write(&view, c.constant(d.AdoptUpload(cell, data, tape.Stamp{})))
		return nil
	}
	d.Enter(request.Caller.Caller)
	if d.BeginOp(); request.InBackward || d.Transaction != 0 {
		d.Steps.GoOn()
	} else {
		d.Steps.Make(uploadKind.Hash)
	}
	t.ops.Accessor.Write(&view, d.AdoptUpload(cell, data, d.Now()))
	d.EndOp(uploadKind)
	return nil
}

func (t *transfers) download(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	if request.Trace != 0 {
		return errUntraceable
	}
	view, from, err := t.viewIn(request, d)
	if from == nil {
		return err
	}
	if ticket := t.beginDownload(request, d, &view); ticket != 0 {
		reply.Add(ticket)
		return nil
	}
	if err := t.settings.noteWait(reply, "a copy to the host"); err != nil {
		return err
	}
	var r *read
	slicesOnHost := false
	t.backend.Locked(func() {
		value := view.Storage.Value()
		if d.Enter(request.Caller.Caller); view.SlicesOnHost(t.backend.Compiler.Target.IsOnHost) {
			slicesOnHost = !view.IsStoredAsIs()
		} else {
			value = t.ops.Accessor.Read(&view)
		}
		if value != nil {
			r = t.beginRead(request, d, value, "")
		}
	})
	data := request.Data(view.Type().Bytes())
	if r == nil {
		view.CopyFrom(nil, data)
		return nil
	}
	return t.finishRead(request, r, func() error {
		if !slicesOnHost {
			return r.CopyTo(data)
		}
		storage, err := r.Bytes()
		if err == nil {
			view.CopyFrom(storage, data)
		}
		return err
	})
}

// read is one that may be part of a report.
type read struct {
	*stream.Read
	cost       explain.Cost
	isReported bool
}

// beginRead needs the lock. cause is empty for a copy that the script has asked for.
func (t *transfers) beginRead(request *wire.Request, d *stream.Stream, value *tape.Value, cause string) *read {
	r := &read{Read: d.BeginRead(value), isReported: len(t.observers.reports) > 0}
	if r.isReported {
		if cause == "" && value.Type.Elements() == 1 {
			cause = "a number is copied to the host"
		}
		t.observers.report(explain.Event{Kind: explain.Read, Site: request.Site, Cause: cmp.Or(cause, "a tensor is copied to the host")}, &r.cost)
	}
	return r
}

// finishRead waits for a read's value, lets the caller take it, and ends the read. It must be called without the lock.
func (t *transfers) finishRead(request *wire.Request, r *read, take func() error) error {
	defer t.backend.Locked(r.End)
	if r.isReported {
		// A report lists compiles by themselves, so a read's time starts once they have ended.
		defer func(start time.Time) { t.observers.waited.Add(int64(time.Since(start))) }(time.Now())
		for !t.AwaitBuilds() {
			if request.Interrupted() {
				return fault.New(fault.Interrupted, "interrupted")
			}
		}
		defer func(start time.Time) { r.cost.Store(int64(time.Since(start))) }(time.Now())
	}
	if err := r.Await(&request.Caller); err != nil {
		return err
	}
	return take()
}
