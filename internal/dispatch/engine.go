// Package dispatch answers the shim's requests. It picks the tier that serves each op, memoises the
// result by signature, and records it.
//
// One lock covers all recording. It is never held during a wait, a transfer or a compilation.
package dispatch

import (
	"cmp"
	"sync"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/tensor"
)

// Engine is the state behind the device "tpu". Each job has a type of its own, in the file of its name.
// All of them need the lock, unless they say otherwise.
type Engine struct {
	runtime  *device.Runtime
	lock     sync.Mutex
	storages storageTable
	accessor *tensor.Accessor

	settings  settings
	tiers     tiers
	traces    traceTable
	transfers transfers
	shares    shareTable
	events    eventTable
	groups    groupTable
	graphs    graphTable
	observers observers
	planner   planner

	forms forms

	// These are reused from call to call.
	decoder  decoder
	operands []*graph.Value
	numbers  []uint64
}

// Start connects to the backend that the host asks for.
func Start(machine host.Host) (*Engine, error) {
	fallback, err := machine.Keyword("TORCH_TPU_FALLBACK", "warn", "error")
	if err != nil {
		return nil, err
	}
	mode, err := eagerModeOf(machine)
	if err != nil {
		return nil, err
	}
	runtime, err := device.Start(machine)
	if err != nil {
		return nil, err
	}
	verifies, devices := runtime.Compiler.Verifies, len(runtime.Devices)
	e := &Engine{
		runtime: runtime, accessor: tensor.NewAccessor(verifies),
		tiers: newTiers(verifies, fallback == "error"), traces: traceTable{open: map[int]*trace{}},
		events: newEventTable(), groups: newGroupTable(devices, verifies),
		observers: newObservers(), planner: planner{machine: machine},
	}
	e.startSettings(mode)
	e.shares.open, e.shares.attached = map[int]*share{}, map[*tensor.Storage]*share{}
	e.decoder.storages, e.storages.onDoubt = &e.storages, e.awaitWriter
	e.graphs.finished = map[int]*replayable{}
	runtime.Observe = func(event device.Launched) {
		if warning := e.observers.observe(event, runtime.Shaper.Step()); warning != "" {
			runtime.Warnings <- warning
		}
	}
	return e, nil
}

// Serve answers a request. It never panics.
func (e *Engine) Serve(request *Request, reply *Reply) {
	*reply = Reply{Words: reply.Words[:0], handles: reply.handles[:0]}
	if err := e.serveThrough(request, reply); err != nil {
		e.releaseResults(reply)
		reply.Status, reply.Words = Failed, reply.Words[:0]
		reply.addError(err)
	} else if reply.Warning == nil {
		reply.Warning = e.runtime.TakeWarning()
	}
}

func (e *Engine) serve(request *Request, reply *Reply) (err error) {
	d, err := e.runtime.Device(request.Device)
	if err != nil {
		return err
	}
	if c := e.graphs.open.Load(); c != nil {
		if isServed, err := e.screen(c, request, d); isServed {
			return err
		}
	}
	if e.shares.hasAttached.Load() {
		defer func() { err = cmp.Or(err, e.settleSharesAfter(request, d)) }()
	}
	switch request.Verb {
	case Call:
		return e.call(request, d, reply)
	case Upload:
		return e.upload(request, d)
	case Download:
		return e.download(request, d, reply)
	case Share:
		return e.share(request, d, reply)
	case Synchronize:
		if err := e.noteWait(reply, "a synchronization"); err != nil {
			return err
		}
		return e.synchronize(request, d)
	case Step:
		return e.actOnStep(request, reply)
	case MemoryStats:
		return e.memoryStats(request, d, reply)
	case Event:
		return e.event(request, d, reply)
	case Join:
		return e.join(request, d, reply)
	case Leave:
		return e.leave(request, d, reply)
	case Post:
		return e.post(request, reply)
	case Collect:
		return e.collect(request, d)
	case Graph:
		return e.actOnGraph(request, d, reply)
	}
	e.lock.Lock()
	defer e.lock.Unlock()
	words := e.decoder.reset(request.Words)
	switch request.Verb {
	case Define:
		return e.tiers.define(words.text(), reply)
	case Allocate:
		bytes := words.int()
		reserve(request, d, bytes)
		reply.add(e.storages.add(tensor.NewStorage(e.recorder(request, d), bytes)))
	case Resize:
		storage, bytes := e.storages.get(words.int()), words.int()
		reserve(request, d, bytes-storage.Bytes())
		storage.Resize(bytes)
	case BeginTrace:
		e.beginTrace(request, reply)
	case EndTrace:
		e.endTrace(request, words.args())
	case AbandonTrace:
		e.abandonTrace(request, words.int() != 0, words.text())
	case Unshare:
		e.shares.end(words.int())
	case DrawKey:
		reply.add(int(request.Generator.NextKey()))
	case FallBack:
		return e.fallBack(request, words.text(), reply)
	case EndFallBack:
		e.endFallBack(request, words.text(), words.int())
	case FindVoid:
		d.Enter(request.Caller)
		findVoid(words.args()[0].Items, reply)
	case NoteRoles:
		e.noteRoles(d, words.int() != 0, words)
	}
	return nil
}

// locked runs a function under the recording lock.
func (e *Engine) locked(run func()) {
	e.lock.Lock()
	defer e.lock.Unlock()
	run()
}

// recorder returns where a request's work is recorded. It may throw an interlude.
func (e *Engine) recorder(request *Request, d *device.Device) *graph.Recorder {
	if request.Trace != 0 {
		return &e.traces.open[request.Trace].Recorder
	}
	e.heedSettings(request.Thread, d)
	if c := e.captureOn(d); c != nil {
		c.Scope = d.Scope
		return &c.Recorder
	}
	e.enter(request, d)
	return &d.Recorder
}
