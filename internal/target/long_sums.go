package target

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// The error of a running sum grows with its length: in float32 it stops counting at 2^24. Kernels for matmuls of thin
// matrices keep just one such sum for each result, where PyTorch's keep dozens. So a long contraction becomes a batch
// of short ones, and a sum over that batch. The matmuls within other composites are left alone.
var SplitLongContractions = Rewriting("split long contractions", inBlocks)

// With these, `python -m conformance.edges.reductions` passes from ten thousand elements on.
const (
	minSplitTerms = 8192
	blockTerms    = 256
	// A matmul is thin if one side is at most this long.
	maxThinSide = 64
	// The terms must outnumber each side by this factor, which leaves out a model's layers. A block's terms outnumber
	// the thin side by as much, so that the blocks' results are few beside the operands.
	termsPerSide = 16
)

func inBlocks(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	result := in.Results()
	if in.Name() != hlo.MatMulName || !result[0].DType.IsInexact() {
		return nil
	}
	x, y, c := operands[0], operands[1], in.Contraction()
	leftFree, rightFree := c.Free(x.Rank(), y.Rank())
	count := func(x hlo.Value, dims []int) int { return hlo.Product(hlo.Pick(x.Dims(), dims)) }
	batch, rows, terms, columns := hlo.Pick(x.Dims(), c.LeftBatch), count(x, leftFree), count(x, c.Left), count(y, rightFree)
	thin, thick, last := min(rows, columns), max(rows, columns), len(batch)+1
	isDot := thick == 1 && terms > MaxFusedTerms
	if !isDot && (terms < max(minSplitTerms, termsPerSide*thick) || thin > maxThinSide) {
		return nil
	}
	x = x.Transpose(slices.Concat(c.LeftBatch, leftFree, c.Left)...).Reshape(append(slices.Clip(batch), rows, terms)...)
	y = y.Transpose(slices.Concat(c.RightBatch, rightFree, c.Right)...).Reshape(append(slices.Clip(batch), columns, terms)...)
	if isDot {
		return []hlo.Value{x.Convert(result[0].DType).Mul(y.Convert(result[0].DType)).Sum(last).Reshape(result[0].Dims...)}
	}
	size := blockSize(terms, max(blockTerms, termsPerSide*thin))
	blocks := CeilDiv(terms, size)
	split := func(x hlo.Value) hlo.Value {
		if terms%size != 0 {
			x = x.Pad(0, nil, hlo.With(hlo.Repeat(0, last+1), last, blocks*size-terms), nil)
		}
		return x.Reshape(append(hlo.With(x.Dims(), last, blocks), size)...).MoveDim(last, last-1)
	}
	x.Builder().Precision = in.Precision()
	leading, summed := hlo.Range(0, last), []int{last + 1}
	partial := split(x).Dot(split(y), hlo.Contraction{LeftBatch: leading, RightBatch: leading, Left: summed, Right: summed})
	return []hlo.Value{partial.Sum(last - 1).Reshape(result[0].Dims...)}
}

// blockSize prefers a divisor of the terms, since padding them copies both operands.
func blockSize(terms, most int) int {
	for size := most; size >= most/2; size-- {
		if terms%size == 0 {
			return size
		}
	}
	return most
}

// CeilDiv divides, and rounds up.
func CeilDiv(x, y int) int { return (x + y - 1) / y }
