package session

import (
	"cmp"
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/ops"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/schedule/padding"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/wire"
)

// EagerMode says when recorded ops run. The values are part of the Python API.
type EagerMode int32

const (
	DeferAndFuse EagerMode = iota
	DeferNever
	// Blocking is DeferNever, and waits for each op, so that its failure is raised at its call.
	Blocking
)

// settings are the user's choices for the ops that are recorded next.
type settings struct {
	core
	// These two are read without the lock.
	blocks        atomic.Pointer[blocks]
	syncDebugMode atomic.Int32
	lastBlock     int
}

func (s *settings) of(thread int) *Choices { return s.blocks.Load().of(thread) }

func newSettings(c core, mode EagerMode) *settings {
	s, pads, isDry := &settings{core: c}, padding.Auto, false
	s.blocks.Store(newBlocks(Choices{EagerMode: &mode, Padding: &pads, IsDry: &isDry}, nil))
	c.ops.PrecisionOf = func(thread int) *hlo.Precision { return s.of(thread).Precision }
	c.backend.PolicyOf = func(thread int) schedule.Policy {
		return schedule.Policy{Padding: *s.of(thread).Padding, Options: s.of(thread).Options}
	}
	return s
}

// recorder returns where a request's work is recorded, with the scope of its thread. It may have the request retried.
func (s *settings) recorder(request *wire.Request, d *stream.Stream) ops.Recorder {
	if request.Trace != 0 {
		return s.ops.TraceOf(request.Trace)
	}
	if c := s.captureOn(d); c != nil {
		c.Scope = s.of(request.Thread).Scope
		return c
	}
	s.enter(request, d)
	return d
}

func (s *settings) enter(request *wire.Request, d *stream.Stream) {
	d.Scope = s.of(request.Thread).Scope
	d.BeginCall(request.Caller.Caller)
}

func eagerModeOf(machine host.Host) (EagerMode, error) {
	fuses, err := machine.Switch("TORCH_TPU_DEFER_AND_FUSE", true)
	blocks, other := machine.Switch("TORCH_TPU_LAUNCH_BLOCKING", false)
	err = cmp.Or(err, other)
	switch {
	case blocks:
		return Blocking, err
	case !fuses:
		return DeferNever, err
	}
	return DeferAndFuse, err
}

// EagerModeOf returns the mode of a thread.
func (s *settings) EagerModeOf(thread int) EagerMode { return *s.of(thread).EagerMode }

// The values of the mode that torch.cuda.set_sync_debug_mode sets. Zero lets a script wait in silence.
const (
	warnOfWaits = iota + 1
	refuseWaits
)

func (s *settings) SyncDebugMode() int        { return int(s.syncDebugMode.Load()) }
func (s *settings) SetSyncDebugMode(mode int) { s.syncDebugMode.Store(int32(mode)) }

// noteWait warns of a call that makes the script wait for the device, or refuses it, if the script has asked for that.
func (s *settings) noteWait(reply *wire.Reply, what string) error {
	const message = "called a synchronizing tpu operation: "
	switch s.SyncDebugMode() {
	case warnOfWaits:
		warning := message + what
		reply.Warning = &warning
	case refuseWaits:
		return fault.New(fault.Runtime, message+"%s", what)
	}
	return nil
}

// BeginBlock puts some choices in force, and returns the id with which to end them.
func (s *settings) BeginBlock(thread int, choices Choices, isPrivate bool) int {
	s.backend.Lock()
	defer s.backend.Unlock()
	s.lastBlock++
	b := block{choices, s.lastBlock, thread, isPrivate}
	s.changeSettings(b, s.blocks.Load().with(b))
	return b.id
}

func (s *settings) EndBlock(id int) {
	s.backend.Lock()
	defer s.backend.Unlock()
	now := s.blocks.Load()
	s.changeSettings(now.open[slices.IndexFunc(now.open, func(b block) bool { return b.id == id })], now.without(id))
}

// SetEagerMode is an assignment to torch.tpu.eager_mode.
func (s *settings) SetEagerMode(thread int, mode EagerMode) {
	s.backend.Lock()
	defer s.backend.Unlock()
	s.changeSettings(block{Choices: Choices{EagerMode: &mode}, thread: thread}, s.blocks.Load().withEagerMode(thread, mode))
}

// changeSettings needs the lock. A precision or a scope goes into an op as it is recorded. The other settings are
// read at a cut, so the work that was recorded under their last values is launched first.
func (s *settings) changeSettings(cause block, next *blocks) {
	cuts := cause.EagerMode != nil || cause.Padding != nil || cause.IsDry != nil || cause.Options != nil
	for _, d := range s.backend.Streams {
		if cuts && cause.isPrivate {
			d.Enter(tape.Caller{Thread: cause.thread})
			d.Flush()
		} else if cuts {
			d.FlushAll()
		}
	}
	s.blocks.Store(next)
	for _, d := range s.backend.Streams {
		if d.Device = d.Queue; *next.ofOthers.IsDry {
			d.Device = d.Dry
		}
	}
}
