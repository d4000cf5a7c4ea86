package target

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// The error of a running sum grows with its length: in float32 it stops counting at 2^24. Kernels for matmuls of thin
// matrices keep just one such sum for each result, where PyTorch's keep dozens. So a long contraction becomes a batch
// of short ones, and a sum over that batch. The matmuls within other composites are left alone.
var splitLongContractions = Pass{"split long contractions", func(_ Target, f *hlo.Func) *hlo.Func { return f.Rewritten(inBlocks) }}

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
	isDot := thick == 1 && terms > maxFusedTerms
	if !isDot && (terms < max(minSplitTerms, termsPerSide*thick) || thin > maxThinSide) {
		return nil
	}
	x = x.Transpose(slices.Concat(c.LeftBatch, leftFree, c.Left)...).Reshape(append(slices.Clip(batch), rows, terms)...)
	y = y.Transpose(slices.Concat(c.RightBatch, rightFree, c.Right)...).Reshape(append(slices.Clip(batch), columns, terms)...)
	if isDot {
		return []hlo.Value{x.Convert(result[0].DType).Mul(y.Convert(result[0].DType)).Sum(last).Reshape(result[0].Dims...)}
	}
	size := blockSize(terms, max(blockTerms, termsPerSide*thin))
	blocks := ceilDiv(terms, size)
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

// XLA's CPU compiler adds 32 terms at a time, and then 32 of those sums, and so on. That loses up to ten times what
// PyTorch does. Its code is scalar, and so is as fast in float64.
var widenLongSums = Pass{"widen long sums", func(_ Target, f *hlo.Func) *hlo.Func { return f.Rewritten(widenedSum) }}

func widenedSum(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if !in.IsSum() || operands[0].DType().Real() != hlo.Float32 {
		return nil
	}
	x, dims := operands[0], in.Dimensions()
	if hlo.Product(hlo.Pick(x.Dims(), dims)) <= maxFusedTerms {
		return nil
	}
	return []hlo.Value{x.Convert(x.DType().Double()).Sum(dims...).Convert(x.DType())}
}
