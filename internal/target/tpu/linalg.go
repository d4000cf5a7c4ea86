package tpu

import (
	"fmt"

	"torchtpu-go/internal/hlo"
)

// These are the calls that JAX makes for a TPU. None of them can ignore padding, and none is exact in double precision.

func takesFactorisation(in hlo.Instr, a hlo.Value) bool {
	return a.DType() == hlo.Float32 && !in.Attributes().Has(hlo.PaddedAttribute)
}

// luDecomposition has the results of the composite, in the same order.
func luDecomposition(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if !takesFactorisation(in, operands[0]) {
		return nil
	}
	return hlo.Builtin("LuDecomposition", "", in.Results(), operands[0])
}

// householderProduct forms all of Q, and so is taken only where all of it is wanted.
func householderProduct(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	q := in.Results()[0]
	if rank := len(q.Dims); !takesFactorisation(in, operands[0]) || !q.Equal(operands[0].Type()) || q.Dims[rank-1] != q.Dims[rank-2] {
		return nil
	}
	return hlo.Builtin("ProductOfElementaryHouseholderReflectors", "", in.Results(), operands[:2]...)
}

// Above this order, JAX leaves XLA's two-sided Jacobi method too.
const mostJacobiOrder = 256

func eigh(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	a := operands[0]
	if order := a.Dim(a.Rank() - 1); !takesFactorisation(in, a) || order > mostJacobiOrder || order <= 2 {
		return nil
	}
	// It is to read the lower triangle, sort its results, and stop after so many sweeps or at this tolerance.
	options := fmt.Sprintf("1,1,%d,%g", 100, 1e-7)
	results := hlo.Builtin("Eigh", options, []hlo.Type{a.Type(), in.Results()[0]}, a)
	return []hlo.Value{results[1], results[0]}[:len(in.Results())]
}
