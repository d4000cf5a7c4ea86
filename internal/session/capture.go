package session

import (
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/ops"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// capture is a graph while its work is being recorded. It shadows all of the device's storages, so ops
// take their usual way, but run nothing and change nothing.
type capture struct {
	ops.Unrun
	id, thread int
	stream     *stream.Stream
	shadows    []*tensor.Shadow
	draws      draws
	// These become the graph's.
	hasStep bool
	groups  []int
}

func (c *capture) Reserve(bytes int, mayWait bool) { c.stream.Reserve(bytes, mayWait) }

// NextKey returns the number of a draw, whose key each replay derives again.
func (c *capture) NextKey(g *kernel.Generator) uint64 { return c.draws.add(g) }

// constant puts an upload in a storage that only the graph knows, and returns its stand-in. So it is an input
// like any other, and not a part of a program's text.
func (c *capture) constant(value *tape.Value) *tape.Value {
	s := tensor.NewStorage(c.stream.On(), value.Type.Bytes())
	s.Store(value)
	c.shadows = append(c.shadows, s.Shadow(c.Tape))
	s.Free()
	return s.Value()
}

func notInCapture(action, remedy string) error {
	return fault.New(fault.Runtime, "%s is not possible while a graph is being captured on tpu, since a capture runs nothing. %s", action, remedy+fault.See("a-capture-refuses-a-call"))
}

// screen refuses the requests that could not be replayed.
func (t *graphs) screen(c *capture, request *wire.Request, d *stream.Stream) (err error) {
	isOwn := request.Thread == c.thread
	switch verb := request.Verb; {
	case request.Trace != 0, !isOwn && d != c.stream:
	case verb == abi.Step:
		t.backend.Locked(func() { c.hasStep = c.hasStep || isOwn })
	case verb == abi.Download, verb == abi.Share:
		err = notInCapture("reading a tensor on the host, as .item(), .cpu() and print do,", "Read it after a replay.")
	case verb == abi.Synchronize, verb == abi.Event && request.Words[0] != abi.DropEvent:
		err = notInCapture("waiting for the device, or timing it,", "Do that after a replay.")
	case verb == abi.Post:
		err = notInCapture("send or recv", "Call it between the replays of two graphs.")
	case verb == abi.FallBack:
		t.backend.Locked(func() {
			err = notInCapture("falling back to PyTorch's CPU kernel, as "+t.ops.Name(request.Op)+" must,", "Call it outside the graph.")
		})
	case verb != abi.Call && verb != abi.Upload && verb != abi.Collect:
	case d != c.stream:
		err = notInCapture("work on another device", "A graph holds the work of the device that was current when its capture began.")
	case !isOwn && !request.InBackward:
		err = notInCapture("work from another thread", "Let that thread wait until the capture has ended.")
	}
	return err
}

func (t *graphs) beginCapture(request *wire.Request, d *stream.Stream, id int) {
	d.FlushAll()
	c := &capture{Unrun: ops.Unrun{Tape: tape.New()}, id: id, thread: request.Thread, stream: d}
	c.draws.watch(request.Generator)
	for _, s := range t.ops.Storages.All {
		if s != nil && s.Tape == d.On() {
			c.shadows = append(c.shadows, s.Shadow(c.Tape))
		}
	}
	d.IsCapturing.Store(true)
	t.capture.Store(c)
}

// madeIn returns the storages that a capture has made and that PyTorch still holds.
func (t *graphs) madeIn(c *capture) []*tensor.Storage {
	return slices.DeleteFunc(slices.Clone(t.ops.Storages.All), func(s *tensor.Storage) bool { return s == nil || s.Tape != c.Tape || s.IsShadowed() })
}

// endCapture leaves storages and generators as they were before the capture.
func (t *graphs) endCapture(c *capture) {
	for _, s := range t.madeIn(c) {
		s.Settle(c.stream.On())
	}
	for _, shadow := range c.shadows {
		shadow.End()
	}
	c.draws.rewind()
	c.stream.IsCapturing.Store(false)
	t.capture.Store(nil)
}

// finish turns a capture into a graph, before it is ended. Its numbers become constants.
func (t *graphs) finish(c *capture) *graph {
	g := &graph{stream: c.stream, hasStep: c.hasStep, groups: c.groups, draws: c.draws.finished(), options: t.settings.of(c.thread).Options}
	written, behind, places := t.madeIn(c), map[*tape.Value]*tensor.Storage{}, map[*tape.Value]int{}
	for _, shadow := range c.shadows {
		if behind[shadow.StandIn] = shadow.Storage; shadow.Storage.Value() != shadow.StandIn {
			written = append(written, shadow.Storage)
		}
	}
	written = slices.DeleteFunc(written, func(s *tensor.Storage) bool { return s.Value() == nil })
	for _, n := range c.Nodes {
		for i := range n.Outputs {
			places[&n.Outputs[i]] = len(places)
		}
	}
	// Handles are reused, so their order says nothing, and equal captures must give equal programs.
	slices.SortStableFunc(written, func(a, b *tensor.Storage) int { return places[a.Value()] - places[b.Value()] })
	var results, standIns []*tape.Value
	for _, s := range written {
		results, g.outputs = append(results, s.Value()), append(g.outputs, pin(s, s.Value().Type))
	}
	g.chain, standIns = schedule.Divide(c.Thread, nil, results, schedule.Policy{Kinds: t.ops.Kinds(), IsCapture: true}).Chain("a captured graph")
	for _, standIn := range standIns {
		g.inputs = append(g.inputs, pin(behind[standIn], standIn.Type))
	}
	return g
}
