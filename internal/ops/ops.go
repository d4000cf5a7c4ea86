// Package ops is one op's way in. It decodes a call, picks what serves its signature, which is a rule, a decomposition
// or PyTorch's CPU kernel, and records it. All of it needs the recording lock.
package ops

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// Dispatcher knows the ops, and the storages that their tensors name.
type Dispatcher struct {
	Storages wire.Storages
	Accessor *tensor.Accessor
	// PrecisionOf gives the precision that the user has chosen for a thread, or nil.
	PrecisionOf func(thread int) *hlo.Precision

	tiers
	calls       calls
	predictions predictions
	// traces holds those that have begun and not ended. The id zero stands for none.
	traces    map[int]*trace
	lastTrace int

	// These are reused from call to call.
	decoder            wire.Decoder
	operands, computed []*tape.Value
	numbers            []uint64
}

// Recorder is where the work of a call goes: a device's stream, a trace or a capture.
type Recorder interface {
	// On returns its tape.
	On() *tape.Tape
	// Reserve panics unless new storages fit. With mayWait, that is not known before they are launched.
	Reserve(bytes int, mayWait bool)
	NextKey(*kernel.Generator) uint64
	EndOp(tape.OpKind)
	Flush()
	// Alone is for a large graph. If its work is to run, it gets programs of its own.
	Alone(isChain bool, record func())
}

// New returns a Dispatcher. One that verifies builds anew whatever it has remembered, and compares the two.
func New(verifies bool) *Dispatcher {
	d := &Dispatcher{Accessor: tensor.NewAccessor(verifies), traces: map[int]*trace{}}
	d.tiers = tiers{ids: map[string]int{}, lowerings: memo.New[lowering](maxSignatures, nil), verifies: verifies}
	d.decoder.Storages = &d.Storages
	return d
}

// Decode returns a decoder for a request. Its results last until the next.
func (d *Dispatcher) Decode(request *wire.Request) *wire.Decoder {
	return d.decoder.Reset(request.Words, request.Places)
}

var precisionOfPasses = [...]hlo.Precision{1: hlo.Default, 3: hlo.High, 6: hlo.Highest}

// headingOf returns all of a call but its values.
func (d *Dispatcher) headingOf(request *wire.Request) aten.Args {
	args := aten.Args{Op: d.ops[request.Op].Op, DefaultDType: aten.DTypeOf(request.DefaultDType)}
	if request.AtFullPrecision || !args.Op.HeedsPrecision() {
		args.Precision, args.ConvolutionPrecision = hlo.Highest, hlo.Highest
	} else if t := d.traces[request.Trace]; t != nil {
		args.Precision, args.ConvolutionPrecision = t.ofMatMuls, t.ofConvolutions
	} else if chosen := d.PrecisionOf(request.Thread); chosen != nil {
		args.Precision, args.ConvolutionPrecision = *chosen, *chosen
	} else {
		matMul, convolution := request.Passes()
		args.Precision, args.ConvolutionPrecision = precisionOfPasses[matMul], precisionOfPasses[convolution]
	}
	if args.Precision != args.ConvolutionPrecision && aten.IsConvolution(args.Op.Name) {
		args.Precision = args.ConvolutionPrecision
	}
	return args
}

func (d *Dispatcher) argsOf(request *wire.Request) aten.Args {
	args := d.headingOf(request)
	args.Values = d.Decode(request).Args()
	return args
}

// newTensor allocates a tensor, and adds it to the reply.
func (d *Dispatcher) newTensor(on *tape.Tape, t hlo.Type, strides []int, reply *wire.Reply) tensor.View {
	view := newView(on, t, strides)
	reply.AddTensor(d.Storages.Add(view.Storage), &view)
	return view
}

func newView(on *tape.Tape, t hlo.Type, strides []int) tensor.View {
	view := tensor.View{DType: t.DType, Sizes: t.Dims, Strides: strides}
	view.Storage = tensor.NewStorage(on, view.Span()*t.DType.Size())
	return view
}
