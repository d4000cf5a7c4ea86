package dispatch

import (
	"math"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/collective"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// The constants and the word format below are documented in internal/abi/abi.h.

// Verb says what a Request asks for.
type Verb int

const (
	Define       Verb = abi.Define
	Call         Verb = abi.Call
	Allocate     Verb = abi.Allocate
	Resize       Verb = abi.Resize
	Upload       Verb = abi.Upload
	Download     Verb = abi.Download
	Synchronize  Verb = abi.Synchronize
	BeginTrace   Verb = abi.BeginTrace
	EndTrace     Verb = abi.EndTrace
	AbandonTrace Verb = abi.AbandonTrace
	FallBack     Verb = abi.FallBack
	EndFallBack  Verb = abi.EndFallBack
	DrawKey      Verb = abi.DrawKey
	MemoryStats  Verb = abi.MemoryStats
	Event        Verb = abi.Event
	Join         Verb = abi.Join
	Leave        Verb = abi.Leave
	Collect      Verb = abi.Collect
	NoteRoles    Verb = abi.NoteRoles
	AwaitChecks  Verb = abi.AwaitChecks
	Post         Verb = abi.Post
	Graph        Verb = abi.Graph
)

// Status says how a Request was answered, or what the shim must do to have it answered.
type Status int

const (
	Done           Status = abi.Done
	Failed         Status = abi.Failed
	NeedsResize    Status = abi.NeedsResize
	NeedsProbe     Status = abi.NeedsProbe
	NeedsTrace     Status = abi.NeedsTrace
	NeedsComposite Status = abi.NeedsComposite
	NeedsCPU       Status = abi.NeedsCPU
	Rejected       Status = abi.Rejected
)

// Tag starts each value in the words of a Request or a Reply.
type Tag = int

const (
	TagNone       Tag = abi.None
	TagBool       Tag = abi.Bool
	TagInt        Tag = abi.Int
	TagFloat      Tag = abi.Float
	TagComplex    Tag = abi.Complex
	TagString     Tag = abi.String
	TagInts       Tag = abi.Ints
	TagList       Tag = abi.List
	TagTensor     Tag = abi.Tensor
	TagHostScalar Tag = abi.HostScalar
	TagForeign    Tag = abi.Foreign
	TagOpaque     Tag = abi.Opaque
	TagArgument   Tag = abi.Argument
)

// Request is one message from the shim. Its slices are valid only until it is answered.
type Request struct {
	Verb Verb
	// Op and Trace are ids from earlier replies. Trace is zero outside a trace.
	Op, Device, Trace int
	graph.Caller
	// Probed says that the CPU kernel has accepted the call, and Traced that it has just been traced.
	Probed, Traced bool
	DefaultDType   int
	Generator      *device.Generator
	Words          []int
	// Data returns the host memory of an Upload or a Download.
	Data func(bytes int) []byte
	// Peers belongs to a Join. It is nil for a group whose other ranks are simulated.
	Peers collective.Peers
	// Interrupted is polled during waits.
	Interrupted func() bool
}

// Reply is the answer to a Request.
type Reply struct {
	Status  Status
	Words   []int
	Warning *string
	// handles lists the storages that the words hand over.
	handles []int
}

func (r *Reply) add(words ...int) { r.Words = append(r.Words, words...) }

func (r *Reply) addInts(items []int) { r.Words = append(append(r.Words, len(items)), items...) }

func (r *Reply) addText(text string) {
	r.add(len(text))
	for _, char := range []byte(text) {
		r.add(int(char))
	}
}

func (r *Reply) addTensor(handle int, v *tensor.View) {
	r.handles = append(r.handles, handle)
	result := [abi.ResultWords]int{abi.ResultStorage: handle, abi.ResultBytes: v.Storage.Bytes(), abi.ResultDType: aten.CodeOf(v.DType)}
	r.add(TagTensor)
	r.add(result[:]...)
	r.addInts(v.Sizes)
	r.addInts(v.Strides)
}

func (r *Reply) addConstant(constant *aten.Arg) {
	switch constant.Kind {
	case aten.Bool:
		r.add(TagBool, constant.Int)
	case aten.Int:
		r.add(TagInt, constant.Int)
	default:
		r.add(TagNone)
	}
}

// decoder reads a request's words. Its results share memory with them and with its next use.
type decoder struct {
	words    []int
	arena    []aten.Arg
	storages *storageTable
}

func (d *decoder) reset(words []int) *decoder {
	d.words, d.arena = words, d.arena[:0]
	return d
}

func (d *decoder) int() int { return d.take(1)[0] }

func (d *decoder) take(count int) (taken []int) {
	taken, d.words = d.words[:count:count], d.words[count:]
	return taken
}

func (d *decoder) ints() []int { return d.take(d.int()) }

func (d *decoder) float() float64 { return math.Float64frombits(uint64(d.int())) }

func (d *decoder) text() string {
	chars := d.ints()
	text := make([]byte, len(chars))
	for i, char := range chars {
		text[i] = byte(char)
	}
	return string(text)
}

func (d *decoder) args() []aten.Arg {
	start, count := len(d.arena), d.int()
	d.arena = append(d.arena, make([]aten.Arg, count)...)
	args := d.arena[start : start+count : start+count]
	for i := range args {
		d.arg(&args[i])
	}
	return args
}

func (d *decoder) arg(a *aten.Arg) {
	switch d.int() {
	case TagNone:
	case TagBool:
		a.Kind, a.Int = aten.Bool, d.int()
	case TagInt:
		a.Kind, a.Int = aten.Int, d.int()
	case TagFloat:
		a.Kind, a.Float = aten.Float, d.float()
	case TagComplex:
		a.Kind, a.Float, a.Imag = aten.Complex, d.float(), d.float()
	case TagString:
		a.Kind, a.Text = aten.String, d.text()
	case TagInts:
		a.Kind, a.Ints = aten.Ints, d.ints()
	case TagList:
		a.Kind, a.Items = aten.List, d.args()
	case TagTensor:
		d.tensor(a)
	case TagHostScalar:
		dtype := aten.DTypeOf(d.int())
		d.arg(a)
		if dtype == hlo.Invalid {
			a.Kind = aten.Opaque
		}
		a.View.DType = dtype
	case TagForeign:
		a.Kind, a.Text = aten.Foreign, d.text()
	default:
		a.Kind = aten.Opaque
	}
}

func (d *decoder) tensor(a *aten.Arg) {
	view := d.take(abi.ViewWords)
	a.Kind, a.View = aten.Tensor, tensor.View{
		Storage: d.storages.get(view[abi.ViewStorage]), DType: aten.DTypeOf(view[abi.ViewDType]),
		Conj: view[abi.ViewConj] != 0, Neg: view[abi.ViewNeg] != 0, Offset: view[abi.ViewOffset],
		Sizes: d.ints(), Strides: d.ints(),
	}
	if value := a.View.Storage.Value(); view[abi.ViewOfParameter] != 0 && value != nil {
		value.IsWeight = true
	}
	if a.View.DType == hlo.Invalid {
		// Its bytes can still be moved.
		a.Kind, a.View.DType = aten.Opaque, hlo.Unsigned(view[abi.ViewElementSize])
	}
}
