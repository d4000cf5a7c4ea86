package target

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
)

const (
	// XLA fuses a sum of up to this many terms with its neighbours. It turns a longer one into several
	// kernels of scalar code, which are slow both to compile and to run.
	maxFusedTerms = 32
	// The error of a running sum grows with its length, so a long sum is taken in blocks, and then summed
	// again. Along a row the library keeps a running sum in each lane of a vector, so blocks can be longer.
	maxTermsAlongRow, maxTermsAcrossRows = onednn.MostOnes, 128
	// A call into the library costs as much as adding up about this many elements in scalar code.
	elementsPerCall = 512
)

// sum turns a long sum of float32 into matmuls with a vector of ones.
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
	if hlo.Product(hlo.Pick(sizes, dims)) <= maxFusedTerms || terms < 4 {
		return x.Sum(dims...)
	}
	blocks := k.blockSums(x, outer, terms, inner)
	if !blocks.Exists() {
		return x.Sum(dims...)
	}
	// The run's first dimension now counts the blocks.
	return k.summed(blocks.Reshape(slices.Concat(sizes[:begin], []int{blocks.Dim(1)}, hlo.Repeat(1, end-begin-1), sizes[end:])...), dims)
}

// blockSums sees x as [outer, terms, inner], and returns [outer, blocks, inner]. It declines if the
// tiles would be many and small.
func (k libraryKernels) blockSums(x hlo.Value, outer, terms, inner int) hlo.Value {
	threads := k.threadsFor(0, materialised(x))
	most := maxTermsAcrossRows
	if inner == 1 {
		most = maxTermsAlongRow
	}
	v := divide(terms, ceilDiv(terms, most), 1)
	// Each tile multiplies [rows, terms of a block] by the ones. The grid's first dimension repeats that.
	rows, repeats := inner, outer
	left := onednn.Tiling{Strides: []int{1, inner}, Steps: []int{terms * inner, v.size * inner}}
	result := onednn.Tiling{Strides: []int{1, 1}, Steps: []int{v.tiles * inner, inner}}
	if inner == 1 {
		for repeats = ceilDiv(threads, v.tiles); outer%repeats != 0; {
			repeats--
		}
		rows = outer / repeats
		left = onednn.Tiling{Strides: []int{terms, 1}, Steps: []int{rows * terms, v.size}}
		result = onednn.Tiling{Strides: []int{v.tiles, 1}, Steps: []int{rows * v.tiles, 1}}
	}
	if tiles := repeats * v.tiles; tiles > 1 && tiles*elementsPerCall > x.Type().Elements() {
		return hlo.Value{}
	}
	left.Sizes, left.LastSizes = []int{rows, v.size}, []int{rows, v.lastSize}
	result.Sizes, result.LastSizes = []int{rows, 1}, []int{rows, 1}
	ones := onednn.Tiling{Sizes: []int{v.size, 1}, LastSizes: []int{v.lastSize, 1}, Strides: []int{1, 1}, Steps: []int{0, 0}}
	return onednn.Task{
		Operation: onednn.MatMul, Left: left, Right: ones, Result: result, Grid: []int{repeats, v.tiles}, Threads: min(threads, repeats*v.tiles),
	}.Call([]int{outer, v.tiles, inner}, x)
}
