package aten

import (
	"torchtpu-go/internal/dtype"
	"torchtpu-go/internal/hlo"
)

// DTypeOf returns the dtype with PyTorch's code, or Invalid if XLA has none like it.
func DTypeOf(code int) hlo.DType { return dtype.FromTorchCode(code) }

// CodeOf returns PyTorch's code for a dtype.
func CodeOf(d hlo.DType) int { return d.TorchCode() }

// NameOf returns PyTorch's name for a dtype.
func NameOf(d hlo.DType) string { return d.TorchName() }

// OpMathType returns the dtype in which PyTorch computes on d.
func OpMathType(d hlo.DType) hlo.DType {
	if d.IsFloat() && d.Size() < 4 {
		return hlo.Float32
	}
	return d
}

// Category orders dtypes as PyTorch does: bool, integer, float, complex.
func Category(d hlo.DType) int {
	switch {
	case d.IsComplex():
		return 4
	case d.IsFloat():
		return 3
	case d.IsInteger():
		return 2
	case d == hlo.Bool:
		return 1
	}
	return 0
}

// PromoteTypes is torch.promote_types. Invalid stands for no dtype at all.
func PromoteTypes(a, b hlo.DType) hlo.DType {
	low, high := min(a, b), max(a, b)
	barelySupported := func(d hlo.DType) bool { return d.IsUnsigned() && d != hlo.Uint8 }
	switch {
	case low == high || low == hlo.Invalid:
	case low.IsFloat8() || high.IsFloat8() || (barelySupported(low) || barelySupported(high)) && !high.IsFloat():
		Reject("%v and %v have no common dtype", a, b)
	case low == hlo.Uint8 && high == hlo.Int8:
		return hlo.Int16
	case low == hlo.Float16 && high == hlo.BFloat16:
		return hlo.Float32
	case low == hlo.Float64 && high == hlo.Complex64:
		return hlo.Complex128
	}
	return high
}

// ResultType is torch.result_type: a tensor without dimensions, and after it a Python number,
// counts only if it is of a higher category.
func ResultType(defaultFloat hlo.DType, args ...*Arg) hlo.DType {
	var ranks [3]hlo.DType
	for _, arg := range args {
		d, rank := arg.DType(), 0
		switch {
		case arg.View.DType == hlo.Invalid:
			rank = 2
			if d.IsFloat() {
				d = defaultFloat
			} else if d.IsComplex() {
				d = defaultFloat.Complex()
			}
		case len(arg.View.Sizes) == 0:
			rank = 1
		}
		ranks[rank] = PromoteTypes(ranks[rank], d)
	}
	result := ranks[2]
	for _, stronger := range []hlo.DType{ranks[1], ranks[0]} {
		switch {
		case Category(stronger) >= Category(result):
			result = stronger
		case stronger.IsFloat() && stronger.Size() < 4:
			Decline("XLA has no 32-bit complex type")
		case stronger.IsFloat():
			result = stronger.Complex()
		}
	}
	return result
}
