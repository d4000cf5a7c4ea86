// Package session answers the shim's requests and Python's commands. Each kind of them has a type of its own, in the file
// of its name, which holds its state and names the others that it needs.
//
// All state needs the backend's lock, unless it says otherwise. A method that serves a request or a command takes that itself.
package session

import (
	"cmp"
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/ops"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// Session is the state behind the device "tpu".
type Session struct {
	core
	*settings
	*observers
	*planner
	*groups
	transfers *transfers
	shares    *shares
	graphs    *graphs
	events    *events
	fallbacks *fallbacks
	*backlog
}

// core is what every kind of request needs.
type core struct {
	// machine is the host as it was at the start.
	machine *host.Host
	backend *stream.Backend
	ops     *ops.Dispatcher
	// capture is the one that a process may have under way. Reading it needs no lock.
	capture *atomic.Pointer[capture]
}

// Start connects to the backend that the host asks for.
func Start(machine host.Host) (*Session, error) {
	fallback, err := machine.Keyword("TORCH_TPU_FALLBACK", "warn", "error")
	if err != nil {
		return nil, err
	}
	mode, err := eagerModeOf(machine)
	if err != nil {
		return nil, err
	}
	backend, err := stream.Start(machine)
	if err != nil {
		return nil, err
	}
	c := core{&machine, backend, ops.New(backend.Compiler.Verifies), new(atomic.Pointer[capture])}
	c.ops.Storages.OnDoubt = func(s *tensor.Storage) { c.streamOf(s).AwaitWriter(s.Value()) }
	s := &Session{core: c, settings: newSettings(c, mode), observers: newObservers(c), events: newEvents(c)}
	s.planner = &planner{core: c, observers: s.observers}
	s.groups = newGroups(c, s.settings)
	s.transfers = &transfers{core: c, settings: s.settings, observers: s.observers}
	s.shares = &shares{transfers: s.transfers, open: map[int]*share{}, attached: map[*tensor.Storage]*share{}}
	s.transfers.downloads.mustBlock = &s.shares.hasAttached
	s.graphs = &graphs{core: c, settings: s.settings, groups: s.groups, finished: map[int]*graph{}}
	s.fallbacks = &fallbacks{core: c, observers: s.observers, areForbidden: fallback == "error", warned: map[string]bool{}}
	s.backlog = newBacklog(c, s.settings, s.shares)
	return s, nil
}

// streamOf returns the stream of a storage that is on a device.
func (c core) streamOf(s *tensor.Storage) *stream.Stream {
	return c.backend.Streams[slices.IndexFunc(c.backend.Streams, func(d *stream.Stream) bool { return d.On() == s.Tape })]
}

// captureOn returns the capture that takes a device's work, or nil.
func (c core) captureOn(d *stream.Stream) *capture {
	if open := c.capture.Load(); open != nil && open.stream == d {
		return open
	}
	return nil
}

// Serve answers a request. It never panics.
func (s *Session) Serve(request *wire.Request, reply *wire.Reply) {
	*reply = wire.Reply{Words: reply.Words[:0], Handles: reply.Handles[:0]}
	if err := stream.Serve(&request.Caller, func() error { return s.serve(request, reply) }); err != nil {
		// The shim will never see the reply's new tensors.
		s.backend.Locked(func() {
			for _, handle := range reply.Handles {
				s.ops.Storages.Remove(handle)
			}
		})
		reply.Fail(err)
	} else if reply.Warning == nil {
		reply.Warning = s.backend.TakeWarning()
	}
}

func (s *Session) serve(request *wire.Request, reply *wire.Reply) (err error) {
	d, err := s.backend.Stream(request.Device)
	if err != nil {
		return err
	}
	if request.Verb == abi.HandOver {
		return s.handOver(request, d)
	}
	if c := s.capture.Load(); c != nil {
		if err := s.graphs.screen(c, request, d); err != nil {
			return err
		}
	}
	if s.shares.hasAttached.Load() {
		defer func() { err = cmp.Or(err, s.shares.settle(request, s.graphs.streamUsedBy(request, d))) }()
	}
	switch request.Verb {
	case abi.Call:
		return s.call(request, d, reply)
	case abi.Upload:
		return s.transfers.upload(request, d)
	case abi.Download:
		return s.transfers.download(request, d, reply)
	case abi.AwaitDownload:
		return s.transfers.awaitDownload(request, reply)
	case abi.Share:
		return s.shares.share(request, d, reply)
	case abi.Synchronize:
		if err := s.noteWait(reply, "a synchronization"); err != nil {
			return err
		}
		return d.Synchronize(&request.Caller)
	case abi.Step:
		return s.actOnStep(request, reply)
	case abi.MemoryStats:
		return s.memoryStats(request, d, reply)
	case abi.Event:
		return s.events.act(request, d, reply)
	case abi.Join:
		return s.join(request, d, reply)
	case abi.Leave:
		s.leave(request, d, reply)
	case abi.Collect:
		return s.collect(request, d)
	case abi.Graph:
		return s.graphs.act(request, d, reply)
	default:
		return s.serveAtOnce(request, d, reply)
	}
	return nil
}

// serveAtOnce serves the requests that never wait.
func (s *Session) serveAtOnce(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	s.backend.Lock()
	defer s.backend.Unlock()
	switch words := s.ops.Decode(request); request.Verb {
	case abi.Define:
		return s.ops.Define(words.Text(), reply)
	case abi.Allocate:
		bytes, r := words.Int(), s.recorder(request, d)
		r.Reserve(bytes, false)
		reply.Add(s.ops.Storages.Add(tensor.NewStorage(r.On(), bytes)))
		s.permit(request, d)
	case abi.Resize:
		storage, bytes := s.ops.Storages.Get(words.Int()), words.Int()
		if request.Trace == 0 {
			d.Reserve(bytes-storage.Bytes(), false)
		}
		storage.Resize(bytes)
	case abi.BeginTrace:
		s.ops.BeginTrace(request, reply)
	case abi.EndTrace:
		s.ops.EndTrace(request, words.Args())
	case abi.AbandonTrace:
		s.ops.AbandonTrace(request, words.Int() != 0, words.Text())
	case abi.Unshare:
		s.shares.end(words.Int())
	case abi.DrawKey:
		reply.Add(int(request.Generator.NextKey()))
	case abi.FallBack:
		return s.fallbacks.begin(request, words.Text(), reply)
	case abi.EndFallBack:
		s.fallbacks.end(request, words.Text(), words.Int())
	case abi.Post:
		return s.post(request, reply)
	case abi.FindVoid:
		// The reply says of each tensor whether a call that failed has left it with no values.
		d.Enter(request.Caller.Caller)
		for _, item := range words.Args()[0].Items {
			storage := item.View.Storage
			reply.AddBool(storage != nil && storage.Value() != nil && storage.Value().Made.IsVoid())
		}
	case abi.NoteRoles:
		s.noteRoles(d, words.Int() != 0, words)
	}
	return nil
}

// actOnStep serves the verb by which Python makes an optimizer's step a transaction.
func (s *Session) actOnStep(request *wire.Request, reply *wire.Reply) error {
	switch action, caller := request.Words[0], &request.Caller; action {
	case abi.BeginStep:
		return s.backend.Begin(caller, request.Words[1])
	case abi.PauseStep:
		reply.AddBool(s.backend.Pause(caller))
		return nil
	case abi.AbandonStep:
		hasGradients, err := s.backend.Abandon(caller)
		reply.AddBool(hasGradients)
		return err
	default:
		oldest, err := s.backend.Commit(caller, action == abi.EndOptimizerStep)
		reply.Add(oldest)
		s.backend.Locked(func() { reply.AddBool(s.hasExchanged) })
		return err
	}
}
