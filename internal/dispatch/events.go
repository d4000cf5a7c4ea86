package dispatch

import (
	"time"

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

// eventTable holds the timed events that have been recorded.
type eventTable struct {
	marks map[int]*device.Mark
	last  int
	// epoch is what their times count from.
	epoch time.Time
}

func newEventTable() eventTable { return eventTable{marks: map[int]*device.Mark{}, epoch: time.Now()} }

// update does the part of an action that needs the lock, and returns the mark that it is about.
func (t *eventTable) update(action, handle int, d *device.Device, reply *Reply) *device.Mark {
	mark := t.marks[handle]
	if action == recordEvent || mark == nil {
		d.FlushAll()
		mark = d.Mark()
	}
	if action == recordEvent || action == dropEvent {
		delete(t.marks, handle)
	}
	if action == recordEvent {
		t.last++
		t.marks[t.last] = mark
		reply.add(t.last)
	}
	return mark
}

func (e *Engine) event(request *Request, d *device.Device, reply *Reply) error {
	action, handle := request.Words[0], request.Words[1]
	var mark *device.Mark
	e.locked(func() { mark = e.events.update(action, handle, d, reply) })
	switch action {
	case queryEvent:
		reply.add(aten.BoolArg(mark.IsPassed()).Int)
	case awaitEvent:
		if err := e.await(request, d, mark.Fence); err != nil {
			return err
		}
		return e.takeError(request, d)
	case timeEvent:
		if !mark.IsPassed() {
			return fault.New(fault.Runtime, "Both events must be completed before calculating elapsed time.")
		}
		reply.add(int(mark.Time().Sub(e.events.epoch)))
	}
	return nil
}
