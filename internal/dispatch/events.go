package dispatch

import (
	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
)

// The actions on an event. Only timed events reach Go. Handle zero stands for all work so far.
const (
	recordEvent = abi.RecordEvent
	queryEvent  = abi.QueryEvent
	awaitEvent  = abi.AwaitEvent
	timeEvent   = abi.TimeEvent
	dropEvent   = abi.DropEvent
)

func (e *Engine) event(request *Request, d *device.Device, reply *Reply) error {
	action, handle := request.Words[0], request.Words[1]
	var mark *device.Mark
	e.locked(func() {
		mark = e.events[handle]
		if action == recordEvent || mark == nil {
			d.Flush()
			mark = d.Mark()
		}
		if action == recordEvent || action == dropEvent {
			delete(e.events, handle)
		}
		if action == recordEvent {
			e.lastHandle++
			e.events[e.lastHandle] = mark
			reply.add(e.lastHandle)
		}
	})
	switch action {
	case queryEvent:
		reply.add(aten.BoolArg(mark.IsPassed()).Int)
	case awaitEvent:
		if err := mark.Wait(request.Interrupted); err != nil {
			return err
		}
		return d.TakeError(request.Thread)
	case timeEvent:
		if !mark.IsPassed() {
			return fault.New(fault.Runtime, "Both events must be completed before calculating elapsed time.")
		}
		reply.add(int(mark.Time().Sub(e.started)))
	}
	return nil
}
