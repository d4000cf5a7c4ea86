package dispatch

import (
	"cmp"
	"errors"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
)

// actOnStep serves the verb Step, by which Python makes the calls of an optimizer's step one call.
func (e *Engine) actOnStep(request *Request, reply *Reply) error {
	switch action, id := request.Words[0], request.Words[1]; action {
	case abi.BeginStep:
		if err := e.raiseEarlyOnAll(request); err != nil {
			return err
		}
		e.onEachDevice(request, func(d *device.Device) { d.BeginStep(id) })
	case abi.PauseStep:
		hasWrites := false
		e.onEachDevice(request, func(d *device.Device) { hasWrites = hasWrites || d.StepHasWrites() })
		if !hasWrites {
			e.onEachDevice(request, (*device.Device).EndStep)
		}
		reply.add(aten.BoolArg(!hasWrites).Int)
	case abi.AbandonStep:
		return e.abandonStep(request, reply)
	default:
		return e.endStep(request, action == abi.EndOptimizerStep, reply)
	}
	return nil
}

// onEachDevice calls a function under the lock, as the request's thread. A device that is being captured runs nothing.
func (e *Engine) onEachDevice(request *Request, visit func(*device.Device)) {
	e.locked(func() {
		for _, d := range e.runtime.Devices {
			if e.captureOn(d) == nil {
				d.Enter(request.Caller)
				visit(d)
			}
		}
	})
}

// raiseEarlyOnAll is raiseEarly for each device. On the CPU it waits for collectives too, so that a rank which has died is
// noticed before the step, as it is with Gloo. A chip would idle for that, and undoes the step instead.
func (e *Engine) raiseEarlyOnAll(request *Request) error {
	for _, d := range e.runtime.Devices {
		if e.captureOn(d) == nil {
			if err := e.raiseEarly(request, d, e.runtime.Platform == "cpu"); err != nil {
				return err
			}
		}
	}
	return nil
}

// endStep replies with the thread's oldest step that may yet be undone, and whether any collective has been called.
func (e *Engine) endStep(request *Request, isOptimizers bool, reply *Reply) error {
	var used []*device.Device
	e.onEachDevice(request, func(d *device.Device) {
		if d.StepHasWork() {
			used = append(used, d)
		}
		// The cut makes every step of a loop yield the same programs.
		if isOptimizers {
			d.Flush()
		}
	})
	if len(used) > 1 {
		// No device can make sure of another's launches, so each keeps its old values until all have run.
		e.onEachDevice(request, (*device.Device).Flush)
		for _, d := range used {
			if err := e.settle(request, d); err != nil {
				return errors.Join(err, e.abandonStep(request, &Reply{}))
			}
		}
	}
	e.onEachDevice(request, (*device.Device).EndStep)
	if isOptimizers {
		e.transfers.endStep()
		e.locked(e.runtime.Shaper.EndStep)
	}
	if err := e.raiseEarlyOnAll(request); err != nil {
		return err
	}
	oldest, hasCollectives := 0, false
	e.onEachDevice(request, func(d *device.Device) {
		id := d.OldestStep()
		oldest, hasCollectives = min(cmp.Or(oldest, id), cmp.Or(id, oldest)), e.groups.hasExchanged
	})
	reply.add(oldest, aten.BoolArg(hasCollectives).Int)
	return nil
}

// abandonStep undoes a step that has raised. It fails only if an earlier call has.
func (e *Engine) abandonStep(request *Request, reply *Reply) (err error) {
	var used []*device.Device
	e.onEachDevice(request, func(d *device.Device) {
		if d.AbandonStep() {
			used = append(used, d)
		}
	})
	hasGradients := false
	for _, d := range used {
		var raised *graph.Raised
		if failure := e.settle(request, d); graph.IsAbandonment(failure) && errors.As(failure, &raised) {
			hasGradients = hasGradients || raised.HasGradients
		} else {
			err = cmp.Or(err, failure)
		}
	}
	reply.add(aten.BoolArg(hasGradients).Int)
	return err
}
