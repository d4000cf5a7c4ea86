package dispatch

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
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
	// These two are read without the lock.
	blocks        atomic.Pointer[blocks]
	syncDebugMode atomic.Int32
	lastBlock     int
}

func (s *settings) of(thread int) *Choices { return s.blocks.Load().of(thread) }

// startSettings puts the defaults in force.
func (e *Engine) startSettings(mode EagerMode) {
	padding, isDry := bucket.Auto, false
	e.settings.blocks.Store(newBlocks(Choices{EagerMode: &mode, Padding: &padding, IsDry: &isDry}, nil))
	for _, d := range e.runtime.Devices {
		d.Shaper = shaperByThread{e, d}
	}
}

// shaperByThread pads each program as the thread that recorded it has chosen.
type shaperByThread struct {
	engine *Engine
	device *device.Device
}

func (s shaperByThread) Shape(p *graph.Program, inputs []*graph.Value) graph.Shape {
	shaper := s.engine.runtime.Shaper
	shaper.SetMode(*s.engine.settings.of(s.device.CutThread()).Padding)
	return shaper.Shape(p, inputs)
}

// heedSettings gives a device the scope and the options of the thread that records next. It needs the lock.
func (e *Engine) heedSettings(thread int, d *device.Device) {
	chosen := e.settings.of(thread)
	d.Scope = chosen.Scope
	// Options are read at a cut, so all pending work must have the same.
	if len(d.Options)+len(chosen.Options) > 0 && !maps.Equal(d.Options, chosen.Options) {
		d.FlushAll()
		d.Options = chosen.Options
	}
}

var precisionOfPasses = [...]hlo.Precision{1: hlo.Default, 3: hlo.High, 6: hlo.Highest}

// precisionsFor returns the precision of an op's own products, and that of any convolutions that it calls.
func (e *Engine) precisionsFor(request *Request, o *op) (own, ofConvolutions hlo.Precision) {
	if request.AtFullPrecision || !o.HeedsPrecision() {
		return hlo.Highest, hlo.Highest
	}
	if t := e.traces.open[request.Trace]; t != nil {
		own, ofConvolutions = t.ofMatMuls, t.ofConvolutions
	} else if chosen := e.settings.of(request.Thread).Precision; chosen != nil {
		own, ofConvolutions = *chosen, *chosen
	} else {
		matMul, convolution := request.Passes()
		own, ofConvolutions = precisionOfPasses[matMul], precisionOfPasses[convolution]
	}
	if aten.IsConvolution(o.Name) {
		own = ofConvolutions
	}
	return own, ofConvolutions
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
func (e *Engine) EagerModeOf(thread int) EagerMode { return *e.settings.of(thread).EagerMode }

// The values of the mode that torch.cuda.set_sync_debug_mode sets. Zero lets a script wait in silence.
const (
	warnOfWaits = iota + 1
	refuseWaits
)

func (e *Engine) SyncDebugMode() int        { return int(e.settings.syncDebugMode.Load()) }
func (e *Engine) SetSyncDebugMode(mode int) { e.settings.syncDebugMode.Store(int32(mode)) }

// noteWait warns of a call that makes the script wait for the device, or refuses it, if the script has asked for that.
func (e *Engine) noteWait(reply *Reply, what string) error {
	const message = "called a synchronizing tpu operation: "
	switch e.SyncDebugMode() {
	case warnOfWaits:
		warning := message + what
		reply.Warning = &warning
	case refuseWaits:
		return fault.New(fault.Runtime, message+"%s", what)
	}
	return nil
}

// BeginBlock puts some choices in force, and returns the id with which to end them.
func (e *Engine) BeginBlock(thread int, choices Choices, isPrivate bool) int {
	e.lock.Lock()
	defer e.lock.Unlock()
	e.settings.lastBlock++
	b := block{choices, e.settings.lastBlock, thread, isPrivate}
	e.changeSettings(b, e.settings.blocks.Load().with(b))
	return b.id
}

func (e *Engine) EndBlock(id int) {
	e.lock.Lock()
	defer e.lock.Unlock()
	now := e.settings.blocks.Load()
	e.changeSettings(now.open[slices.IndexFunc(now.open, func(b block) bool { return b.id == id })], now.without(id))
}

// SetEagerMode is an assignment to torch.tpu.eager_mode.
func (e *Engine) SetEagerMode(thread int, mode EagerMode) {
	e.lock.Lock()
	defer e.lock.Unlock()
	e.changeSettings(block{Choices: Choices{EagerMode: &mode}, thread: thread}, e.settings.blocks.Load().withEagerMode(thread, mode))
}

// changeSettings needs the lock. A precision or a scope goes into an op as it is recorded. The other settings are
// read at a cut, so the work that was recorded under their last values is launched first.
func (e *Engine) changeSettings(cause block, next *blocks) {
	cuts := cause.EagerMode != nil || cause.Padding != nil || cause.IsDry != nil || cause.Options != nil
	for _, d := range e.runtime.Devices {
		if cuts && cause.isPrivate {
			d.Enter(graph.Caller{Thread: cause.thread})
			d.Flush()
		} else if cuts {
			d.FlushAll()
		}
	}
	e.settings.blocks.Store(next)
	e.runtime.IsDry = *next.ofOthers.IsDry
	for _, d := range e.runtime.Devices {
		e.heedSettings(cause.thread, d)
	}
}

// ForgetSizes lets programs start at their exact sizes again, so that one test does not pad those of another.
func (e *Engine) ForgetSizes() {
	e.Flush()
	e.locked(e.runtime.Shaper.Forget)
}

// ForgetNovelty is for checks that make new programs on purpose. Taken for restless work, they would test no fusion.
func (e *Engine) ForgetNovelty() { e.locked(e.runtime.Shaper.ForgetNovelty) }

// SetTraceScope names the ops that a graph's trace records next. A graph's scopes go within that of its call.
func (e *Engine) SetTraceScope(trace int, scope string) {
	e.locked(func() { e.traces.open[trace].Scope = scope })
}
