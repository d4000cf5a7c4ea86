package session

import (
	"runtime/debug"
	"slices"
	"strings"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// graphs holds those of torch.accelerator.Graph and torch.tpu.TPUGraph. The id zero stands for none.
type graphs struct {
	core
	settings *settings
	groups   *groups
	finished map[int]*graph
	last     int
}

// graph is one whose capture has ended: its chain, and the storages that it reads and writes.
type graph struct {
	stream          *stream.Stream
	chain           *program.Chain
	inputs, outputs []static
	draws           draws
	// groups lists those of its collectives.
	groups []int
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

func (g *graph) eachStatic(visit func(static)) {
	for _, list := range [][]static{g.inputs, g.outputs} {
		for _, s := range list {
			visit(s)
		}
	}
}

var errNoGraph = fault.New(fault.Runtime, "this graph holds no capture: capture one first")

func (t *graphs) get(id int) (g *graph) {
	t.backend.Locked(func() { g = t.finished[id] })
	return g
}

// streamUsedBy returns the stream whose storages a request may have used, or whose collectives it may have waited for, or nil.
func (t *graphs) streamUsedBy(request *wire.Request, d *stream.Stream) *stream.Stream {
	switch request.Verb {
	case abi.Call, abi.Upload, abi.Download, abi.Synchronize:
		return d
	case abi.Graph:
		if g := t.get(request.Words[1]); g != nil && request.Words[0] == abi.ReplayGraph {
			return g.stream
		}
	}
	return nil
}

func (t *graphs) act(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	action, id := request.Words[0], request.Words[1]
	if action == abi.BeginGraph || action == abi.EndGraph || action == abi.DropGraph {
		if action == abi.EndGraph {
			// The tape of a whole step is garbage by then, and the first replay's compiles would add to its memory.
			defer debug.FreeOSMemory()
		}
		return t.change(request, d, action, id, reply)
	}
	switch g := t.get(id); {
	case g == nil:
		return errNoGraph
	case action == abi.ReplayGraph:
		return t.replay(request, id, g)
	case action == abi.DumpGraph:
		var text strings.Builder
		isDumped := map[*kernel.Kernel]bool{}
		for _, link := range g.chain.Nodes {
			if isDumped[link.Kernel] {
				continue
			}
			source, err := compile.Lower(program.Of(link.Kernel), t.backend.Compiler.Target, false)
			if isDumped[link.Kernel] = true; err != nil {
				return err
			}
			text.WriteString(source.Text)
		}
		reply.AddText(text.String())
	}
	return nil
}

func (t *graphs) change(request *wire.Request, d *stream.Stream, action, id int, reply *wire.Reply) error {
	t.backend.Lock()
	defer t.backend.Unlock()
	c := t.capture.Load()
	switch isOpen := c != nil && c.id == id; {
	case action == abi.BeginGraph && c != nil:
		return fault.New(fault.Runtime, "a graph is already being captured on tpu: end that capture first")
	case action == abi.BeginGraph && t.finished[id] != nil:
		return fault.New(fault.Runtime, "this graph already holds a capture: call reset() first, or make a new graph")
	case action == abi.BeginGraph:
		t.last++
		t.beginCapture(request, d, t.last)
		reply.Add(t.last)
	case action == abi.EndGraph && !isOpen:
		return fault.New(fault.Runtime, "this graph is not being captured: call capture_begin() first")
	case action == abi.EndGraph:
		defer t.endCapture(c)
		t.finished[id] = t.finish(c)
	case isOpen:
		t.endCapture(c)
	case t.finished[id] != nil:
		t.finished[id].eachStatic(static.Unpin)
		delete(t.finished, id)
	}
	return nil
}

func (t *graphs) replay(request *wire.Request, id int, g *graph) (err error) {
	if err = g.stream.Queue.Room().Wait(request.Interrupted); err == nil && g.hasStep {
		// It is given the thread's error as an eager step is. Left to go on, a loop that never reads would train no more.
		err = g.stream.RaiseEarly(&request.Caller, false)
	}
	if err == nil {
		err = t.launch(request, id, g)
	}
	if err == nil && t.settings.EagerModeOf(request.Thread) == Blocking {
		err = g.stream.Settle(&request.Caller)
	}
	return err
}

func (t *graphs) refusal(request *wire.Request, id int, g *graph) (err error) {
	if c := t.capture.Load(); c != nil && (c.stream == g.stream || c.thread == request.Thread) {
		return notInCapture("a replay", "Call the work that it was captured from.")
	}
	if t.finished[id] == nil {
		return errNoGraph
	}
	if slices.ContainsFunc(g.groups, func(id int) bool { return t.groups.open[id] == nil }) {
		return fault.New(fault.Runtime, "this graph has a collective on a process group that has been destroyed")
	}
	g.eachStatic(func(s static) {
		if s.Bytes() != s.bytes {
			err = fault.New(fault.Runtime, "a tensor that this graph uses has been resized from %d bytes to %d: capture the graph again", s.bytes, s.Bytes())
		}
	})
	return err
}

// launch runs a graph as programs of its own, which are then the same at each replay.
func (t *graphs) launch(request *wire.Request, id int, g *graph) error {
	t.backend.Lock()
	defer t.backend.Unlock()
	// The lock was given up for the waits, in which anything may have happened.
	if err := t.refusal(request, id, g); err != nil {
		return err
	}
	d, inputs := g.stream, make([]*tape.Value, len(g.inputs))
	t.settings.enter(request, d)
	g.eachStatic(func(s static) { d.AwaitWriter(s.Value()) })
	for i, input := range g.inputs {
		input.Conform(input.content)
		inputs[i] = input.Value()
	}
	d.Steps.GoOn()
	d.Replay(g.options, func() {
		for i, value := range d.RecordChain(g.chain, inputs, g.draws.key) {
			g.outputs[i].Store(value)
		}
	})
	if g.draws.advance(); g.hasStep {
		t.backend.EndStep()
	}
	return nil
}
