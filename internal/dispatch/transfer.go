package dispatch

import (
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/tensor"
)

var uploadKind = graph.NewOpKind("upload", false)

// transferred returns the one tensor in a request, if it has any elements.
func (e *Engine) transferred(request *Request) (view tensor.View, ok bool, err error) {
	e.lock.Lock()
	defer e.lock.Unlock()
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
	value, err := d.Upload(view.Type(), data)
	if err != nil {
		return err
	}
	e.locked(func() {
		e.accessor.Write(&view, value)
		d.EndOp(uploadKind)
	})
	return nil
}

func (e *Engine) download(request *Request, d *device.Device) error {
	if request.Trace != 0 {
		return errUntraceable
	}
	view, ok, err := e.transferred(request)
	if !ok {
		return err
	}
	var value *graph.Value
	slicesOnHost := false
	e.locked(func() {
		if value = view.Storage.Value(); !view.SlicesOnHost() {
			value = e.accessor.Read(&view)
		} else {
			slicesOnHost = !view.IsStoredAsIs()
		}
		if value != nil {
			e.prepareFetch(d, value)
		}
	})
	data := request.Data(view.Type().Bytes())
	if !slicesOnHost {
		return e.fetch(request, d, value, data)
	}
	var storage []byte
	if value != nil {
		storage = make([]byte, value.Type.Bytes())
		if err := e.fetch(request, d, value, storage); err != nil {
			return err
		}
	}
	view.CopyFrom(storage, data)
	return nil
}

// prepareFetch launches the work that a value waits for, and keeps it from being donated meanwhile.
func (e *Engine) prepareFetch(d *device.Device, value *graph.Value) {
	if value.Retain(); value.Cell() == nil {
		d.Flush()
	}
	e.runtime.Counters.HostReads++
}

// fetch copies a prepared value to the host. It must be called without the lock.
func (e *Engine) fetch(request *Request, d *device.Device, value *graph.Value, data []byte) error {
	defer e.locked(value.Release)
	if err := settle(request, d); err != nil {
		return err
	}
	return d.Download(value, data)
}

func (e *Engine) synchronize(request *Request, d *device.Device) error {
	e.locked(d.Flush)
	return settle(request, d)
}

// settle waits for all that has been launched, and reports the first failure among it.
func settle(request *Request, d *device.Device) error {
	if err := d.Idle().Wait(request.Interrupted); err != nil {
		return err
	}
	return d.TakeError()
}
