package dispatch

import (
	"math"
	"slices"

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
	Step         Verb = abi.Step
	FindVoid     Verb = abi.FindVoid
	Post         Verb = abi.Post
	Graph        Verb = abi.Graph
	Share        Verb = abi.Share
	Unshare      Verb = abi.Unshare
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
	// AtFullPrecision says that PyTorch made the call as a means to another op, in a composite kernel or a gradient.
	AtFullPrecision bool
	DefaultDType    int
	Generator       *device.Generator
	Words           []int
	// Data returns the host memory of an Upload or a Download.
	Data func(bytes int) []byte
	// Peers belongs to a Join. It is nil for a group whose other ranks are simulated.
	Peers collective.Peers
	// Interrupted is polled during waits.
	Interrupted func() bool
	// Passes returns the bfloat16 passes that PyTorch's settings ask of float32 products.
	Passes func() (ofMatMuls, ofConvolutions int)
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
	// Nearly every op comes here, so the words are grown once.
	start, rank := len(r.Words), len(v.Sizes)
	count := 1 + abi.ResultWords + 2*(1+rank)
	r.Words = slices.Grow(r.Words, count)[:start+count]
	r.Words[start] = TagTensor
	result := r.Words[start+1:]
	result[abi.ResultStorage], result[abi.ResultBytes], result[abi.ResultDType] = handle, v.Storage.Bytes(), aten.CodeOf(v.DType)
	sizes, strides := result[abi.ResultWords:], result[abi.ResultWords+1+rank:]
	sizes[0], strides[0] = rank, rank
	for d, size := range v.Sizes {
		sizes[1+d], strides[1+d] = size, v.Strides[d]
	}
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
	// blanks holds the tensors and numbers so far, and length is that of all the words.
	blanks []blank
	length int
}

func (d *decoder) reset(words []int) *decoder {
	d.words, d.arena, d.blanks, d.length = words, d.arena[:0], d.blanks[:0], len(words)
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

// room reads a count of values, and returns that many empty ones.
func (d *decoder) room() []aten.Arg {
	start, count := len(d.arena), d.int()
	d.arena = append(d.arena, make([]aten.Arg, count)...)
	return d.arena[start : start+count : start+count]
}

func (d *decoder) args() []aten.Arg {
	args := d.room()
	for i := range args {
		d.arg(&args[i])
	}
	return args
}

// call is args for the arguments of an op. It leaves in d.blanks only what the op's signatures leave out.
func (d *decoder) call(op *aten.Op) []aten.Arg {
	args := d.room()
	for i := range args {
		first := len(d.blanks)
		d.arg(&args[i])
		varies := op.Varies(i, &args[i])
		kept := slices.DeleteFunc(d.blanks[first:], func(b blank) bool { return !b.isTensor && !(varies && b.arg.IsNumber()) })
		d.blanks = d.blanks[:first+len(kept)]
	}
	return args
}

func (d *decoder) arg(a *aten.Arg) {
	tag := d.int()
	at := d.length - len(d.words)
	switch tag {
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
	switch tag {
	case TagBool, TagInt, TagFloat, TagComplex:
		d.blanks = append(d.blanks, blank{arg: a, at: at})
	case TagTensor:
		d.blanks = append(d.blanks, blank{arg: a, at: at, isTensor: true, span: a.View.Span()})
	}
}

func (d *decoder) tensor(a *aten.Arg) {
	view := d.take(abi.ViewWords)
	a.Kind, a.View = aten.Tensor, tensor.View{
		DType: aten.DTypeOf(view[abi.ViewDType]), Conj: view[abi.ViewConj] != 0, Neg: view[abi.ViewNeg] != 0,
		Sizes: d.ints(), Strides: d.ints(),
	}
	d.storages.place(&a.View, view)
	if a.View.DType == hlo.Invalid {
		// Its bytes can still be moved.
		a.Kind, a.View.DType = aten.Opaque, hlo.Unsigned(view[abi.ViewElementSize])
	}
}
