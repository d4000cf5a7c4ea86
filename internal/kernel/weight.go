package kernel

import (
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
)

// ProductsPerByte is the multiplications that a processor does in the time that it reads one byte.
const ProductsPerByte = 4

var products = []string{hlo.MatMulName, hlo.ConvolutionName, "stablehlo.dot_general", "stablehlo.convolution"}

// Weight is a rough measure of what it takes to compile and to run some kernels.
type Weight struct {
	Instructions int
	// Work is counted in bytes.
	Work int
	// Bytes sums the results of all instructions. XLA's temporaries are most often a small part of that.
	Bytes int
	// HasProducts says that there is a matmul or a convolution.
	HasProducts bool
}

func (w *Weight) Add(other Weight) {
	w.Instructions, w.Work, w.HasProducts = w.Instructions+other.Instructions, w.Work+other.Work, w.HasProducts || other.HasProducts
	w.Bytes += other.Bytes
}

// Weight needs the recording lock.
func (k *Kernel) Weight() Weight {
	if k.weight != nil {
		return *k.weight
	}
	k.weight = &Weight{}
	for in := range k.Func.Walk() {
		for _, t := range in.Results() {
			k.weight.Bytes += t.Bytes()
		}
		if k.weight.Instructions++; slices.Contains(products, in.Name()) {
			// The sizes of the two factors and of the result multiply to the square of the products.
			operands := in.Operands()
			square := float64(operands[0].Elements()) * float64(operands[1].Elements()) * float64(in.Results()[0].Elements())
			k.weight.Add(Weight{Work: int(math.Sqrt(square)) / ProductsPerByte, HasProducts: true})
		}
	}
	// Most of what lies between its operands and its results is never stored.
	for _, types := range [][]hlo.Type{k.Params, k.Outputs} {
		for _, t := range types {
			k.weight.Work += t.Bytes()
		}
	}
	return *k.weight
}

// MayFuse reports whether XLA may compute the kernel's results within their users, and never store them. It needs the recording lock.
func (k *Kernel) MayFuse() bool {
	return slices.Contains(k.Roles, Operand) && !k.Weight().HasProducts && k.Collective == nil
}
