package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/strided"
)

// sum gives a long sum of float32 to the handler, which keeps its running sums in float64.
func (k libraryKernels) sum(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if !in.IsSum() || operands[0].DType() != hlo.Float32 || operands[0].IsEmpty() {
		return nil
	}
	return []hlo.Value{k.summed(operands[0], in.Dimensions()).Reshape(in.Results()[0].Dims...)}
}

// summed sums the longest run of neighbouring dimensions first. The result may have any shape.
func (k libraryKernels) summed(x hlo.Value, dims []int) hlo.Value {
	sizes, begin, end := x.Dims(), 0, 0
	for _, first := range dims {
		last := first
		for slices.Contains(dims, last+1) {
			last++
		}
		if hlo.Product(sizes[first:last+1]) > hlo.Product(sizes[begin:end]) {
			begin, end = first, last+1
		}
	}
	outer, terms, inner := hlo.Product(sizes[:begin]), hlo.Product(sizes[begin:end]), hlo.Product(sizes[end:])
	if hlo.Product(hlo.Pick(sizes, dims)) <= target.MaxFusedTerms || terms < 4 {
		return x.Sum(dims...)
	}
	// If there are fewer sums than threads, each is taken in blocks. The run's first dimension then counts those.
	threads := k.threadsFor(0, strided.Materialised(x))
	blocks := min(target.CeilDiv(threads, outer), terms/4)
	sums := onednn.Sums(x, outer, terms, inner, blocks, min(threads, outer*blocks))
	return k.summed(sums.Reshape(slices.Concat(sizes[:begin], []int{blocks}, hlo.Repeat(1, end-begin-1), sizes[end:])...), dims)
}
