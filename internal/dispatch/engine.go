// Package dispatch answers the shim's requests. It picks the tier that serves each op, memoises the
// result by signature, and records it.
//
// One lock covers all recording. It is never held during a wait, a transfer or a compilation.
package dispatch

import (
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/collective"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/tensor"
)

const maxSignatures = 1 << 14

// Engine is the state behind the device "tpu".
type Engine struct {
	host            host.Host
	runtime         *device.Runtime
	forbidsFallback bool
	// verifies has every hit in a memo built anew and compared.
	verifies  bool
	started   time.Time
	eagerMode atomic.Int32
	// placeholderReads counts those of a dry run since the last optimizer step.
	placeholderReads atomic.Int32
	planning         *planning

	lock       sync.Mutex
	ops        []*op
	opIDs      map[string]int
	lowerings  memo.Table[lowering]
	storages   storageTable
	accessor   *tensor.Accessor
	traces     map[int]*trace
	lastTrace  int
	collectors []*plan.Collector
	run        *plan.Run
	reports    []*explain.Report
	history    *explain.History
	precision  hlo.Precision
	warned     map[string]bool
	// inBackward says, for each device, whether its last op came from a backward pass.
	inBackward []bool
	// hasCollectives says that data has been exchanged with other ranks. A barrier exchanges none.
	hasCollectives bool
	regions        []region
	groups         map[int]*collective.Group
	exchanges      memo.Table[collective.Lowered]
	events         map[int]*device.Mark
	// lastHandle numbers groups and events.
	lastHandle int

	// These are reused from call to call.
	decoder  decoder
	wanted   call
	key      []byte
	operands []*graph.Value
	numbers  []uint64
}

// op is an operator that the shim has defined, with what has been learnt about it.
type op struct {
	*aten.Op
	undecomposable bool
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
	e := &Engine{
		host: machine, runtime: runtime, forbidsFallback: fallback == "error", verifies: runtime.Compiler.Verifies,
		lowerings: memo.New[lowering](maxSignatures, nil), accessor: tensor.NewAccessor(runtime.Compiler.Verifies),
		opIDs: map[string]int{}, traces: map[int]*trace{}, warned: map[string]bool{}, inBackward: make([]bool, len(runtime.Devices)),
		regions: make([]region, len(runtime.Devices)), groups: map[int]*collective.Group{},
		exchanges: memo.New[collective.Lowered](maxSignatures, nil), events: map[int]*device.Mark{}, started: time.Now(),
	}
	e.eagerMode.Store(int32(mode))
	e.decoder.storages = &e.storages
	e.history, runtime.Observe = explain.NewHistory(), e.observe
	return e, nil
}

// Serve answers a request. It never panics.
func (e *Engine) Serve(request *Request, reply *Reply) {
	*reply = Reply{Words: reply.Words[:0], handles: reply.handles[:0]}
	if err := e.serve(request, reply); err != nil {
		e.releaseResults(reply)
		reply.Status, reply.Words = Failed, append(reply.Words[:0], int(fault.KindOf(err)))
		reply.addText(err.Error())
	} else if reply.Warning == nil {
		reply.Warning = e.runtime.TakeWarning()
	}
}

func (e *Engine) serve(request *Request, reply *Reply) (err error) {
	defer fault.Recover(&err)
	d, err := e.runtime.Device(request.Device)
	if err != nil {
		return err
	}
	switch request.Verb {
	case Call:
		return e.call(request, d, reply)
	case Upload:
		return e.upload(request, d)
	case Download:
		return e.download(request, d)
	case Synchronize:
		return e.synchronize(request, d)
	case AwaitChecks:
		return e.awaitChecks(request)
	case MemoryStats:
		return e.memoryStats(request, d, reply)
	case Event:
		return e.event(request, d, reply)
	case Join:
		return e.join(request, d, reply)
	case Leave:
		return e.leave(request, d)
	case Post:
		return e.post(request, reply)
	case Collect:
		return e.collect(request, d)
	}
	e.lock.Lock()
	defer e.lock.Unlock()
	words := e.decoder.reset(request.Words)
	switch request.Verb {
	case Define:
		return e.define(words.text(), reply)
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
	case DrawKey:
		reply.add(int(request.Generator.NextKey()))
	case FallBack:
		return e.fallBack(request, words.text(), reply)
	case EndFallBack:
		e.endFallBack(request, words.text(), words.int())
	case Census:
		e.census(d, words.int() != 0, words)
	}
	return nil
}

// locked runs a step under the recording lock.
func (e *Engine) locked(step func()) {
	e.lock.Lock()
	defer e.lock.Unlock()
	step()
}

// define replies with an op's id. Each thread of the shim asks once, and all get the same one.
func (e *Engine) define(schema string, reply *Reply) error {
	if _, known := e.opIDs[schema]; !known {
		parsed, err := aten.ParseOp(schema)
		if err != nil {
			return err
		}
		parsed.ID = len(e.ops)
		e.opIDs[schema], e.ops = parsed.ID, append(e.ops, &op{Op: parsed})
	}
	reply.add(e.opIDs[schema])
	return nil
}

// recorder returns where a request's work is recorded.
func (e *Engine) recorder(request *Request, d *device.Device) *graph.Recorder {
	if request.Trace != 0 {
		return &e.traces[request.Trace].Recorder
	}
	d.Caller = request.Caller
	return &d.Recorder
}
