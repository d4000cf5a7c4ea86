package session

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/wire"
)

var errUntraceable = errors.New("it reads values on the host")

// call serves an op. One whose results have sizes that depend on data is tried again once those have been read.
func (s *Session) call(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	if err := d.Queue.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	counts, err := s.attempt(request, d, reply, nil)
	if counts != nil {
		var measured []int
		if measured, err = s.readCounts(request, counts); err == nil {
			err = s.noteWait(reply, "finding the size of a result")
		}
		if err == nil {
			_, err = s.attempt(request, d, reply, measured)
		}
	}
	if err == nil && reply.Status == abi.Done && request.Trace == 0 && s.EagerModeOf(request.Thread) == Blocking {
		err = d.Settle(&request.Caller)
	}
	return err
}

// counts is the read of an ops.Measure.
type counts struct {
	*read
	bounds []int
}

func (s *Session) attempt(request *wire.Request, d *stream.Stream, reply *wire.Reply, measured []int) (*counts, error) {
	s.backend.Lock()
	defer s.backend.Unlock()
	r := s.recorder(request, d)
	if r.On() == d.On() {
		d.BeginOp()
	}
	measure, err := s.ops.Call(request, r, reply, measured)
	if measure == nil {
		if err == nil && reply.Status == abi.Done && request.Trace == 0 {
			if s.backend.Counters.Ops++; s.EagerModeOf(request.Thread) != DeferAndFuse {
				d.Flush()
			}
			s.permit(request, d)
		}
		return nil, err
	}
	cause := "the size of the result of " + s.ops.Name(request.Op)
	switch {
	case request.Trace != 0:
		return nil, errUntraceable
	case r.On() != d.On():
		return nil, notInCapture("finding "+cause+", which depends on data,", "Use an op of fixed size, such as torch.where.")
	}
	return &counts{s.transfers.beginRead(request, d, measure.Counts, cause+" depends on data"), measure.Bounds}, nil
}

// readCounts gives their bounds if a dry run has not computed them.
func (s *Session) readCounts(request *wire.Request, c *counts) (measured []int, err error) {
	data := make([]byte, c.Type.Bytes())
	if err := s.transfers.finishRead(request, c.read, func() error { return c.CopyTo(data) }); err != nil || c.IsMadeUp() {
		return c.bounds, err
	}
	for word := range slices.Chunk(data, 8) {
		measured = append(measured, int(binary.LittleEndian.Uint64(word)))
	}
	return measured, nil
}

// fallbacks follows the ops that PyTorch's CPU kernels serve.
type fallbacks struct {
	core
	observers    *observers
	areForbidden bool
	warned       map[string]bool
	// A fallback's time leaves out what observers.waited has grown by since waitedBefore, when it began.
	waitedBefore int64
}

// begin counts a run of a CPU kernel, or forbids it. The first for an op gets a warning.
func (f *fallbacks) begin(request *wire.Request, reason string, reply *wire.Reply) error {
	name := f.ops.Name(request.Op)
	if request.Trace != 0 {
		return fmt.Errorf("it needs %s, which cannot run on tpu", name)
	}
	if f.areForbidden {
		return fault.New(fault.NotImplemented, "%s cannot run on tpu (%s), and TORCH_TPU_FALLBACK=error forbids PyTorch's CPU kernel.%s", name, reason, fault.See("an-op-falls-back"))
	}
	f.backend.Counters.Ops++
	f.backend.Counters.CountFallback(name)
	f.waitedBefore = f.observers.waited.Load()
	if !f.warned[name] {
		warning := fmt.Sprintf("%s cannot run on tpu (%s), so it falls back to PyTorch's CPU kernel, which is slow. "+
			"Set TORCH_TPU_FALLBACK=error to forbid this.", name, reason) + fault.See("an-op-falls-back")
		f.warned[name], reply.Warning = true, &warning
	}
	return nil
}

func (f *fallbacks) end(request *wire.Request, reason string, nanoseconds int) {
	var cost explain.Cost
	cost.Store(max(int64(nanoseconds)-(f.observers.waited.Load()-f.waitedBefore), 0))
	f.observers.report(explain.Event{Kind: explain.Fallback, Site: request.Site, Cause: f.ops.Name(request.Op) + ": " + reason}, &cost)
}
