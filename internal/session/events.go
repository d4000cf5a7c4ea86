package session

import (
	"time"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/wire"
)

// events holds those that have been recorded. Only timed ones reach Go. Handle zero stands for all work so far.
type events struct {
	core
	marks map[int]*device.Mark
	last  int
	// epoch is what their times count from.
	epoch time.Time
}

func newEvents(c core) *events {
	return &events{core: c, marks: map[int]*device.Mark{}, epoch: time.Now()}
}

// update does the part of an action that needs the lock, and returns the mark that it is about.
func (t *events) update(action, handle int, d *stream.Stream, reply *wire.Reply) *device.Mark {
	mark := t.marks[handle]
	if action == abi.RecordEvent || mark == nil {
		d.FlushAll()
		mark = d.Queue.Mark()
	}
	if action == abi.RecordEvent || action == abi.DropEvent {
		delete(t.marks, handle)
	}
	if action == abi.RecordEvent {
		t.last++
		t.marks[t.last] = mark
		reply.Add(t.last)
	}
	return mark
}

func (t *events) act(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	action, handle := request.Words[0], request.Words[1]
	var mark *device.Mark
	t.backend.Locked(func() { mark = t.update(action, handle, d, reply) })
	switch action {
	case abi.QueryEvent:
		reply.AddBool(mark.IsPassed())
	case abi.AwaitEvent:
		if err := d.Await(&request.Caller, mark.Signal); err != nil {
			return err
		}
		return d.TakeError(&request.Caller)
	case abi.TimeEvent:
		if !mark.IsPassed() {
			return fault.New(fault.Runtime, "Both events must be completed before calculating elapsed time.")
		}
		reply.Add(int(mark.Time().Sub(t.epoch)))
	}
	return nil
}
