package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// XLA's CPU compiler adds 32 terms at a time, and then 32 of those sums, and so on. That loses up to ten times what
// PyTorch does. Its code is scalar, and so is as fast in float64.
var widenLongSums = target.Rewriting("widen long sums", widenedSum)

func widenedSum(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if in.IsSum() && operands[0].DType().IsInteger() {
		return countedInGroups(operands[0], in.Dimensions())
	}
	if !in.IsSum() || operands[0].DType().Real() != hlo.Float32 {
		return nil
	}
	x, dims := operands[0], in.Dimensions()
	if hlo.Product(hlo.Pick(x.Dims(), dims)) <= target.MaxFusedTerms {
		return nil
	}
	return []hlo.Value{x.Convert(x.DType().Double()).Sum(dims...).Convert(x.DType())}
}

// Below this many elements, a mask takes little memory even as 64-bit integers.
const leastCountedInGroups = 1 << 20

// countedInGroups first sums a large mask in groups that XLA fuses. For a longer sum it would store the whole mask as wide integers.
func countedInGroups(x hlo.Value, dims []int) []hlo.Value {
	producer, sources := x.Producer()
	if producer.Name() != "stablehlo.convert" || sources[0].DType() != hlo.Bool || x.Type().Elements() < leastCountedInGroups || len(dims) == 0 {
		return nil
	}
	last, group := slices.Max(dims), target.MaxFusedTerms
	for x.Dim(last)%group != 0 {
		group--
	}
	grouped := sources[0].Reshape(slices.Concat(x.Dims()[:last], []int{x.Dim(last) / group, group}, x.Dims()[last+1:])...)
	return []hlo.Value{grouped.Convert(hlo.Int32).Sum(last + 1).Convert(x.DType()).Sum(dims...)}
}
