package dispatch

import (
	"errors"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
)

// This file says when a thread looks for failures, and when it is given its error. Package graph has the rule itself.

// interlude is the panic of a request that must wait for something first. It is thrown under the lock, before the request
// has changed anything. Once it has been called without the lock, the request is served again from its start.
type interlude func(*Request) error

// serveThrough serves a request, with the interludes that it needs.
func (e *Engine) serveThrough(request *Request, reply *Reply) (err error) {
	defer fault.Recover(&err)
	for {
		wait, err := e.serveOnce(request, reply)
		if wait == nil {
			return err
		}
		if err := wait(request); err != nil {
			return err
		}
	}
}

func (e *Engine) serveOnce(request *Request, reply *Reply) (wait interlude, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			if wait, _ = cause.(interlude); wait == nil {
				panic(cause)
			}
		}
	}()
	return nil, e.serve(request, reply)
}

// addError adds the words of a failed reply. If calls are void, those tell Python what to undo of its own state.
func (r *Reply) addError(err error) {
	r.add(int(fault.KindOf(err)))
	r.addText(err.Error())
	var raised *graph.Raised
	if errors.As(err, &raised) {
		r.add(raised.FirstStep, aten.BoolArg(raised.HasGradients).Int)
	}
}

// enter is the start of a call that records work on a device. It needs the lock, and may throw an interlude.
func (e *Engine) enter(request *Request, d *device.Device) {
	d.Enter(request.Caller)
	switch {
	case d.IsMet():
		panic(interlude(func(request *Request) error { return e.settle(request, d) }))
	case d.IsFull():
		panic(interlude(func(request *Request) error { return e.await(request, d, d.Idle()) }))
	}
	if len(e.runtime.Devices) == 1 {
		return
	}
	// Each device has its own queue, and would know nothing of a failure on another.
	for _, other := range e.runtime.Devices {
		if other != d && other.HasUnawaitedCalls(request.Thread) && e.captureOn(other) == nil {
			other.Enter(request.Caller)
			other.Flush()
			other.MarkAwaited()
			panic(interlude(func(request *Request) error { return e.raiseEarly(request, other, false) }))
		}
	}
}

// awaitWriter throws the interlude for a storage's value, if that is another thread's write which may yet be undone.
func (e *Engine) awaitWriter(r *graph.Recorder, value *graph.Value) {
	for _, d := range e.runtime.Devices {
		if &d.Recorder == r {
			awaited := r.Awaiting(value)
			panic(interlude(func(request *Request) error {
				if err := e.await(request, d, d.Idle()); err != nil {
					return err
				}
				e.locked(awaited)
				return nil
			}))
		}
	}
}

// await passes some fences, and undoes the writes of the calls that are then known to be void, whichever thread made them.
func (e *Engine) await(request *Request, d *device.Device, fences ...device.Fence) error {
	for _, fence := range fences {
		if err := fence.Wait(request.Interrupted); err != nil {
			return err
		}
	}
	d.Judge()
	e.locked(func() {
		if e.captureOn(d) == nil {
			d.Settle()
		}
	})
	return nil
}

// takeError gives the thread its error, if await has found one.
func (e *Engine) takeError(request *Request, d *device.Device) (err error) {
	e.locked(func() {
		d.Enter(request.Caller)
		err = d.TakeError()
	})
	return err
}

// settle waits for all that has been launched, and gives the thread its error.
func (e *Engine) settle(request *Request, d *device.Device) error {
	e.locked(d.IssueSteps)
	if err := e.await(request, d, d.Idle()); err != nil {
		return err
	}
	return e.takeError(request, d)
}

func (e *Engine) synchronize(request *Request, d *device.Device) error {
	e.locked(func() {
		d.FlushAll()
		e.runtime.Shaper.EndStep()
	})
	return e.settle(request, d)
}

// raiseEarly gives the thread its error without waiting for more than it must: for the checks that are not known to
// pass, and the programs that are not known to compile and fit. In most loops that have settled there are none.
func (e *Engine) raiseEarly(request *Request, d *device.Device, awaitsCollectives bool) error {
	var verdicts *device.Verdicts
	e.locked(func() {
		if d.Enter(request.Caller); d.InBackward || d.HasChecks() {
			d.Flush()
		}
	})
	exchanges := d.AfterCollectives()
	if d != e.runtime.Devices[request.Device] && !exchanges.IsPassed() {
		// The device is another rank's, in a thread of this process, and may be waiting for this one.
		return nil
	}
	fences := []device.Fence{d.AfterChecks(), d.AfterDoubts()}
	if awaitsCollectives {
		fences = append(fences, exchanges)
	}
	if e.locked(func() { verdicts = d.GatherVerdicts() }); verdicts != nil {
		defer verdicts.End()
		if err := d.Idle().Wait(request.Interrupted); err != nil {
			return err
		}
		verdicts.Receive()
	}
	if err := e.await(request, d, fences...); err != nil {
		return err
	}
	var hasFailed bool
	e.locked(func() {
		d.Enter(request.Caller)
		hasFailed = d.HasFailed()
	})
	if hasFailed {
		return e.settle(request, d)
	}
	return nil
}

// findVoid replies, for each tensor of a request, whether a call that failed has left it with no values. It needs the lock.
func findVoid(tensors []aten.Arg, reply *Reply) {
	for i := range tensors {
		var value *graph.Value
		if storage := tensors[i].View.Storage; storage != nil {
			value = storage.Value()
		}
		reply.add(aten.BoolArg(value != nil && value.IsVoid()).Int)
	}
}
