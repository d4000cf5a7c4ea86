// Package wire reads the shim's requests and writes their replies. The constants and the format of the words are
// documented in internal/abi/abi.h.
package wire

import (
	"errors"
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/collective"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tensor"
)

// Request is one message from the shim. Its slices are valid only until it is answered.
type Request struct {
	Verb int
	// Op and Trace are ids from earlier replies. Trace is zero outside a trace.
	Op, Trace int
	stream.Caller
	// Probed says that the CPU kernel has accepted the call, and Traced that it has just been traced.
	Probed, Traced bool
	// AtFullPrecision says that PyTorch made the call as a means to another op, in a composite kernel or a gradient.
	AtFullPrecision bool
	DefaultDType    int
	Generator       *kernel.Generator
	Words, Places   []int
	WantsPrediction bool
	// Data returns the host memory of an Upload or a Download.
	Data func(bytes int) []byte
	// Peers belongs to a Join. It is nil for a group whose other ranks are simulated.
	Peers collective.Peers
	// Passes returns the bfloat16 passes that PyTorch's settings ask of float32 products.
	Passes func() (ofMatMuls, ofConvolutions int)
}

// Reply is the answer to a Request.
type Reply struct {
	Status  int
	Words   []int
	Warning *string
	// Handles lists the storages that the words hand over.
	Handles []int
	// PredictionWords counts the last words that are a prediction.
	PredictionWords int
}

func (r *Reply) Add(words ...int) { r.Words = append(r.Words, words...) }

func (r *Reply) AddBool(b bool) { r.Add(aten.BoolArg(b).Int) }

func (r *Reply) AddInts(items []int) { r.Words = append(append(r.Words, len(items)), items...) }

func (r *Reply) AddText(text string) {
	r.Add(len(text))
	for _, char := range []byte(text) {
		r.Add(int(char))
	}
}

func (r *Reply) AddTensor(handle int, v *tensor.View) {
	r.Handles = append(r.Handles, handle)
	// Nearly every op comes here, so the words are grown once.
	start, rank := len(r.Words), len(v.Sizes)
	count := 1 + abi.ResultWords + 2*(1+rank)
	r.Words = slices.Grow(r.Words, count)[:start+count]
	r.Words[start] = abi.Tensor
	result := r.Words[start+1:]
	result[abi.ResultStorage], result[abi.ResultBytes], result[abi.ResultDType] = handle, v.Storage.Bytes(), aten.CodeOf(v.DType)
	sizes, strides := result[abi.ResultWords:], result[abi.ResultWords+1+rank:]
	sizes[0], strides[0] = rank, rank
	for d, size := range v.Sizes {
		sizes[1+d], strides[1+d] = size, v.Strides[d]
	}
}

func (r *Reply) AddConstant(constant *aten.Arg) {
	switch constant.Kind {
	case aten.Bool:
		r.Add(abi.Bool, constant.Int)
	case aten.Int:
		r.Add(abi.Int, constant.Int)
	default:
		r.Add(abi.None)
	}
}

// Fail makes the reply that of an error. If calls are void, its words tell Python what to undo of its own state.
func (r *Reply) Fail(err error) {
	r.Status, r.Words, r.PredictionWords = abi.Failed, append(r.Words[:0], int(fault.KindOf(err))), 0
	r.AddText(err.Error())
	var raised *outcome.Raised
	if errors.As(err, &raised) {
		r.Add(raised.FirstTransaction)
		r.AddBool(raised.HasGradients)
	}
}
