package dispatch

import (
	"maps"
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// capture is a graph while its work is being recorded. All of the device's storages are lent to it, so ops
// take their usual way, but run nothing and change nothing.
type capture struct {
	graph.Capture
	id, thread int
	device     *device.Device
	loans      []*tensor.Loan
	draws      draws
	// hasStep says that an optimizer has stepped.
	hasStep bool
	// collectives lists those that have been recorded, in order.
	collectives []captured
}

// captured is a collective in a graph.
type captured struct {
	group       int
	isSymmetric bool
}

var errReadInCapture = notInCapture("reading a tensor on the host, as .item(), .cpu() and print do,", "Read it after a replay.")

func notInCapture(action, remedy string) error {
	return fault.New(fault.Runtime, "%s is not possible while a graph is being captured on tpu, since a capture runs nothing. %s", action, remedy)
}

// beginCapture needs the lock.
func (e *Engine) beginCapture(request *Request, d *device.Device, id int) {
	d.FlushAll()
	c := &capture{id: id, thread: request.Thread, device: d}
	c.draws.watch(request.Generator)
	for _, s := range e.storages.slots {
		if s != nil && s.Recorder == &d.Recorder {
			c.loans = append(c.loans, s.Lend(&c.Recorder))
		}
	}
	e.graphs.open.Store(c)
}

// captureOn returns the capture that takes a device's work, or nil.
func (e *Engine) captureOn(d *device.Device) *capture {
	if c := e.graphs.open.Load(); c != nil && c.device == d {
		return c
	}
	return nil
}

// screen refuses the requests that could not be replayed, and serves those that mean something else in a
// capture. It leaves the rest alone.
func (e *Engine) screen(c *capture, request *Request, d *device.Device) (isServed bool, err error) {
	isOwn := request.Thread == c.thread
	switch verb := request.Verb; {
	case request.Trace != 0, !isOwn && d != c.device:
		return false, nil
	case verb == Step:
		e.locked(func() { c.hasStep = c.hasStep || isOwn })
	case verb == Download, verb == Share:
		err = errReadInCapture
	case verb == Synchronize, verb == Event && request.Words[0] != abi.DropEvent:
		err = notInCapture("waiting for the device, or timing it,", "Do that after a replay.")
	case verb == Post:
		err = notInCapture("send or recv", "Call it between the replays of two graphs.")
	case verb == FallBack:
		var name string
		e.locked(func() { name = e.tiers.ops[request.Op].Name })
		err = notInCapture("falling back to PyTorch's CPU kernel, as "+name+" must,", "Call it outside the graph.")
	case verb != Call && verb != Upload && verb != Collect:
	case d != c.device:
		err = notInCapture("work on another device", "A graph holds the work of the device that was current when its capture began.")
	case !isOwn && !request.InBackward:
		err = notInCapture("work from another thread", "Let that thread wait until the capture has ended.")
	case verb == Upload:
		return true, e.uploadConstant(c, request)
	}
	return err != nil, err
}

// uploadConstant puts host data in a storage that only the graph knows. So it is an input like any other,
// and not a part of the program's text.
func (e *Engine) uploadConstant(c *capture, request *Request) error {
	view, ok, err := e.transferred(request)
	if !ok {
		return err
	}
	t := view.Type()
	buffer, err := c.device.Upload(t, request.Data(t.Bytes()))
	if err != nil {
		return err
	}
	e.locked(func() {
		value, s := c.device.AdoptUpload(t, request.Data(t.Bytes())), tensor.NewStorage(&c.device.Recorder, t.Bytes())
		value.Cell().Buffer = buffer
		s.Store(value)
		loan := s.Lend(&c.Recorder)
		s.Free()
		c.loans = append(c.loans, loan)
		e.accessor.Write(&view, loan.StandIn)
	})
	return nil
}

// madeIn returns the storages that a capture has made and that PyTorch still holds.
func (e *Engine) madeIn(c *capture) []*tensor.Storage {
	return slices.DeleteFunc(slices.Clone(e.storages.slots), func(s *tensor.Storage) bool {
		return s == nil || s.Recorder != &c.Recorder || s.IsLent()
	})
}

// endCapture leaves storages and generators as they were before the capture. It needs the lock.
func (e *Engine) endCapture(c *capture) {
	for _, s := range e.madeIn(c) {
		s.Settle(&c.device.Recorder)
	}
	for _, loan := range c.loans {
		loan.End()
	}
	c.draws.rewind()
	e.graphs.open.Store(nil)
}

// finish turns a capture into a graph, before it is ended.
func (e *Engine) finish(c *capture) *replayable {
	g := &replayable{device: c.device, hasStep: c.hasStep, collectives: c.collectives, options: maps.Clone(c.device.Options)}
	var results []graph.Result
	var written []*tensor.Storage
	add := func(s *tensor.Storage, earlier *graph.Value) {
		if value := s.Value(); value != nil && value != earlier {
			results, written = append(results, graph.Result{Value: value, Earlier: earlier}), append(written, s)
		}
	}
	behind := map[*graph.Value]*tensor.Storage{}
	for _, loan := range c.loans {
		behind[loan.StandIn] = loan.Storage
		add(loan.Storage, loan.StandIn)
	}
	for _, s := range e.madeIn(c) {
		add(s, nil)
	}
	// Handles are reused, so their order says nothing, and equal captures must give equal programs.
	order := c.Order(results)
	results, written = hlo.Pick(results, order), hlo.Pick(written, order)

	fused := c.Fuse("a captured graph", results)
	g.chain, g.draws = fused.Chain, c.draws.forKeys(fused.Keys)
	for _, standIn := range fused.Inputs {
		g.inputs = append(g.inputs, pin(behind[standIn], standIn.Type))
	}
	for i, s := range written {
		g.outputs = append(g.outputs, pin(s, results[i].Value.Type))
	}
	return g
}
