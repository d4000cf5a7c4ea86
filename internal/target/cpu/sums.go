package cpu

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// XLA's CPU compiler adds 32 terms at a time, and then 32 of those sums, and so on. That loses up to ten times what
// PyTorch does. Its code is scalar, and so is as fast in float64.
var widenLongSums = target.Rewriting("widen long sums", widenedSum)

func widenedSum(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if !in.IsSum() || operands[0].DType().Real() != hlo.Float32 {
		return nil
	}
	x, dims := operands[0], in.Dimensions()
	if hlo.Product(hlo.Pick(x.Dims(), dims)) <= target.MaxFusedTerms {
		return nil
	}
	return []hlo.Value{x.Convert(x.DType().Double()).Sum(dims...).Convert(x.DType())}
}
