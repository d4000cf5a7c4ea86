package ops

import (
	"math/bits"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
)

// XLA's time to compile a concatenation grows faster than its list, and a list that grows would need a new kernel
// for each length. So a long list is joined in chunks, whose lengths are powers of two. These two were
// chosen on the growing list of benchmarks/everyday.py.
const (
	longestWholeList = 32
	longestChunk     = 64
)

// A chunk counts as heavy, which keeps the arguments of one program to some hundreds.
var chunkKind = tape.NewOpKind("a chunk of a list", true, false)

type chunk struct {
	template *aten.Template
	args     aten.Args
}

// recordInChunks records a cat or a stack of a long list, if its chunks show that to be the same as the whole call.
func (in *invocation) recordInChunks(args aten.Args) bool {
	isPlain := in.op.Rule != nil && in.op.Rule.IsJoining() && len(args.Values) == 2 && in.tape.Span != nil
	if !isPlain || len(args.Values[0].Items) <= longestWholeList {
		return false
	}
	var chunks []chunk
	var whole hlo.Type
	dim := args.Values[1].Int
	for items := args.Values[0].Items; len(items) > 0; {
		count := min(1<<(bits.Len(uint(len(items)))-1), longestChunk)
		c := chunk{args: args}
		c.args.Values = slices.Clone(args.Values)
		c.args.Values[0].Items, items = items[:count], items[count:]
		// The first lowering is that of the whole call.
		if c.template = in.ruled(len(chunks)+1, c.args).template; c.template == nil {
			return false
		}
		output := &c.template.Outputs[0]
		if !output.IsComputed() || !slices.Equal(output.Strides, tensor.ContiguousStrides(output.Type.Dims)) {
			return false
		}
		if chunks == nil {
			dim = aten.WrapDim(dim, len(output.Type.Dims))
			whole = hlo.Type{DType: output.Type.DType, Dims: hlo.With(output.Type.Dims, dim, 0)}
		}
		if output.Type.DType != whole.DType || len(output.Type.Dims) != len(whole.Dims) ||
			!slices.Equal(hlo.With(output.Type.Dims, dim, whole.Dims[dim]), whole.Dims) {
			return false
		}
		whole.Dims[dim] += output.Type.Dims[dim]
		chunks = append(chunks, c)
	}

	in.begin(whole.Bytes(), nil)
	part := in.newTensor(in.tape, whole, tensor.ContiguousStrides(whole.Dims), in.reply)
	for _, c := range chunks {
		part.Sizes = c.template.Outputs[0].Type.Dims
		in.Accessor.Write(&part, in.compute(c.template, c.args)[0])
		part.Offset += part.Sizes[dim] * part.Strides[dim]
		in.recorder.EndOp(chunkKind)
	}
	return true
}
