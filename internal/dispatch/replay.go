package dispatch

import (
	"slices"
	"strings"
	"sync/atomic"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// graphTable holds the graphs of torch.accelerator.Graph and torch.tpu.TPUGraph. The id zero stands for none.
type graphTable struct {
	// open is the one capture that a process may have under way. Reading it needs no lock.
	open     atomic.Pointer[capture]
	finished map[int]*replayable
	last     int
}

// replayable is a graph whose capture has ended: its kernels, and the storages that it reads and writes.
type replayable struct {
	device          *device.Device
	chain           *graph.Chain
	collectives     []captured
	inputs, outputs []static
	draws           draws
	// hasStep says that an optimizer stepped in the capture.
	hasStep bool
	// options are the user's for XLA, if the capture had any.
	options map[string]string
}

// static is a storage that a graph uses, as the graph knows it. It lasts as long as the graph does, even if
// PyTorch frees it: the activations that a forward graph saves are freed while the backward one is captured.
type static struct {
	*tensor.Storage
	content hlo.Type
	bytes   int
}

func pin(s *tensor.Storage, content hlo.Type) static {
	s.Pin()
	s.Expected = content
	return static{s, content, s.Bytes()}
}

var errNoGraph = fault.New(fault.Runtime, "this graph holds no capture: capture one first")

// actOnGraph serves the verb Graph.
func (e *Engine) actOnGraph(request *Request, d *device.Device, reply *Reply) error {
	action, id := request.Words[0], request.Words[1]
	if action == abi.BeginGraph || action == abi.EndGraph || action == abi.DropGraph {
		e.lock.Lock()
		defer e.lock.Unlock()
		return e.changeGraph(request, d, action, id, reply)
	}
	var g *replayable
	e.locked(func() { g = e.graphs.finished[id] })
	switch {
	case g == nil:
		return errNoGraph
	case action == abi.ReplayGraph:
		return e.replay(request, id, g)
	case action == abi.DumpGraph:
		var text strings.Builder
		for _, kernel := range g.chain.Kernels() {
			source, err := compile.Lower(graph.Alone(kernel), e.runtime.Compiler.Target, false)
			if err != nil {
				return err
			}
			text.WriteString(source.Text)
		}
		reply.addText(text.String())
	}
	return nil
}

func (e *Engine) changeGraph(request *Request, d *device.Device, action, id int, reply *Reply) error {
	t, c := &e.graphs, e.graphs.open.Load()
	isOpen := c != nil && c.id == id
	switch {
	case action == abi.BeginGraph && c != nil:
		return fault.New(fault.Runtime, "a graph is already being captured on tpu: end that capture first")
	case action == abi.BeginGraph && t.finished[id] != nil:
		return fault.New(fault.Runtime, "this graph already holds a capture: call reset() first, or make a new graph")
	case action == abi.BeginGraph:
		t.last++
		e.beginCapture(request, d, t.last)
		reply.add(t.last)
	case action == abi.EndGraph && !isOpen:
		return fault.New(fault.Runtime, "this graph is not being captured: call capture_begin() first")
	case action == abi.EndGraph:
		defer e.endCapture(c)
		t.finished[id] = e.finish(c)
	case isOpen:
		e.endCapture(c)
	case t.finished[id] != nil:
		t.finished[id].eachStatic(static.Unpin)
		delete(t.finished, id)
	}
	return nil
}

func (g *replayable) eachStatic(visit func(static)) {
	for _, list := range [][]static{g.inputs, g.outputs} {
		for _, s := range list {
			visit(s)
		}
	}
}

func (e *Engine) replay(request *Request, id int, g *replayable) error {
	d := g.device
	if err := d.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	if g.hasStep {
		// It is given the thread's error as an eager step is. Left to go on, a loop that never reads would train no more.
		if err := e.raiseEarly(request, d, false); err != nil {
			return err
		}
	}
	var err error
	e.locked(func() {
		// The lock was given up for the waits, in which anything may have happened.
		if err = e.refusalOfReplay(request, id, g); err == nil {
			e.launch(request, g)
		}
	})
	if err == nil && e.EagerModeOf(request.Thread) == Blocking {
		err = e.settle(request, d)
	}
	return err
}

func (e *Engine) refusalOfReplay(request *Request, id int, g *replayable) (err error) {
	if c := e.graphs.open.Load(); c != nil && (c.device == g.device || c.thread == request.Thread) {
		return notInCapture("a replay", "Call the work that it was captured from.")
	}
	if e.graphs.finished[id] == nil {
		return errNoGraph
	}
	if slices.ContainsFunc(g.collectives, func(c captured) bool { return e.groups.open[c.group] == nil }) {
		return fault.New(fault.Runtime, "this graph has a collective on a process group that has been destroyed")
	}
	g.eachStatic(func(s static) {
		if s.Bytes() != s.bytes {
			err = fault.New(fault.Runtime, "a tensor that this graph uses has been resized from %d bytes to %d: capture the graph again", s.bytes, s.Bytes())
		}
	})
	return err
}

// cutsOf returns the links of a graph that must begin a program, by the rule of recordCollective.
func (e *Engine) cutsOf(g *replayable) (cuts []int) {
	collectives, group, hasChecks := g.collectives, 0, false
	for i, kernel := range g.chain.Kernels() {
		if kernel.Collective == nil {
			hasChecks = hasChecks || len(kernel.Checks) > 0
			continue
		}
		switch c := collectives[0]; {
		case !c.isSymmetric || !e.mayJoin(e.groups.open[c.group]):
			cuts = append(cuts, i, i+1)
		case hasChecks || group != 0 && group != c.group:
			cuts = append(cuts, i)
		}
		collectives, group, hasChecks = collectives[1:], collectives[0].group, false
	}
	return cuts
}

// launch runs a graph as programs of its own, which are then the same at each replay. It needs the lock.
func (e *Engine) launch(request *Request, g *replayable) {
	d := g.device
	e.enter(request, d)
	g.eachStatic(func(s static) {
		if value := s.Value(); value != nil && d.MayBeUndone(value) {
			e.awaitWriter(&d.Recorder, value)
		}
	})
	for _, input := range g.inputs {
		input.Conform(input.content)
	}
	d.Flush()
	// A graph's sizes never change, so padding could only slow it down.
	shaper, options, isTentative := d.Shaper, d.Options, d.IsTentative
	defer func() { d.Shaper, d.Options, d.IsTentative = shaper, options, isTentative }()
	d.Shaper, d.IsTentative = nil, e.groups.regions[slices.Index(e.runtime.Devices, d)].promises == 0
	if len(g.options) > 0 {
		d.Options = g.options
	}
	e.operands = e.operands[:0]
	for _, input := range g.inputs {
		e.operands = append(e.operands, input.Value())
	}
	e.numbers = g.draws.appendKeys(e.numbers[:0])
	keys := e.numbers
	computed := g.chain.Record(&d.Recorder, e.operands, func() (key uint64) {
		key, keys = keys[0], keys[1:]
		return key
	})
	for i, output := range g.outputs {
		output.Store(computed[i])
	}
	d.FlushAt(e.cutsOf(g))
	if g.hasStep {
		e.runtime.Shaper.EndStep()
		e.transfers.endStep()
	}
}
