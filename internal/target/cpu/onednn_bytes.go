package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/strided"
)

// byteWeights multiplies by a matrix of Int8 that the handler widens as it reads it. That takes the weights as a linear
// layer stores them, with the summed dimension last.
func (k libraryKernels) byteWeights(x, wide hlo.Value, c hlo.Contraction) hlo.Value {
	narrow := target.BeforeWidening(wide)
	if !narrow.Exists() || narrow.DType() != hlo.Int8 || narrow.Rank() != 2 || len(c.Right) != 1 || len(c.LeftBatch) > 0 {
		return hlo.Value{}
	}
	weights := strided.Of(narrow).Permuted([]int{1 - c.Right[0], c.Right[0]})
	if !slices.Equal(weights.Strides, strided.RowMajor(weights.Sizes)) {
		return hlo.Value{}
	}
	columns, summed := weights.Sizes[0], weights.Sizes[1]
	x = x.MoveDim(c.Left[0], x.Rank()-1).Convert(hlo.Float32)
	threads := k.threadsFor(x.Type().Elements()*columns, weights)
	return onednn.ByteWeights(x.Reshape(x.Type().Elements()/summed, summed), weights.Buffer.Reshape(columns, summed), threads).
		Reshape(hlo.With(x.Dims(), x.Rank()-1, columns)...)
}

func (k libraryKernels) nibbleWeights(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	x, words, table := operands[0], operands[1], operands[2]
	if in.Attributes().Has(hlo.PaddedAttribute) || x.IsEmpty() || words.IsEmpty() || x.Dim(1)%(table.Dim(0)*onednn.NibbleRun) != 0 {
		return nil
	}
	threads := k.threadsFor(x.Type().Elements()*words.Dim(0), strided.Materialised(words))
	return []hlo.Value{onednn.NibbleWeights(x.Convert(hlo.Float32), words, table, threads)}
}
