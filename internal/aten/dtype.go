package aten

import (
	"math"
	"strings"

	"torchtpu-go/internal/hlo"
)

// scalarTypes is indexed by c10::ScalarType.
var scalarTypes = [...]hlo.DType{
	0: hlo.Uint8, 1: hlo.Int8, 2: hlo.Int16, 3: hlo.Int32, 4: hlo.Int64,
	5: hlo.Float16, 6: hlo.Float32, 7: hlo.Float64, 9: hlo.Complex64, 10: hlo.Complex128,
	11: hlo.Bool, 15: hlo.BFloat16,
	23: hlo.Float8E5M2, 24: hlo.Float8E4M3FN, 25: hlo.Float8E5M2FNUZ, 26: hlo.Float8E4M3FNUZ,
	27: hlo.Uint16, 28: hlo.Uint32, 29: hlo.Uint64,
}

var scalarTypeCodes = func() (codes [hlo.Complex128 + 1]int) {
	for code, dtype := range scalarTypes {
		codes[dtype] = code
	}
	return codes
}()

// DTypeOf returns the dtype with PyTorch's code, or Invalid if XLA has none like it.
func DTypeOf(code int) hlo.DType {
	if code < 0 || code >= len(scalarTypes) {
		return hlo.Invalid
	}
	return scalarTypes[code]
}

// CodeOf returns PyTorch's code for a dtype.
func CodeOf(dtype hlo.DType) int { return scalarTypeCodes[dtype] }

// LargestFloat holds the largest finite value of each float dtype.
var LargestFloat = [...]float64{
	hlo.Float8E5M2: 57344, hlo.Float8E4M3FN: 448, hlo.Float8E5M2FNUZ: 57344, hlo.Float8E4M3FNUZ: 240,
	hlo.Float16: 65504, hlo.BFloat16: 0x1.fep127, hlo.Float32: math.MaxFloat32, hlo.Float64: math.MaxFloat64,
}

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
		dtype, rank := arg.DType(), 0
		switch {
		case arg.View.DType == hlo.Invalid:
			rank = 2
			if dtype.IsFloat() {
				dtype = defaultFloat
			} else if dtype.IsComplex() {
				dtype = defaultFloat.Complex()
			}
		case len(arg.View.Sizes) == 0:
			rank = 1
		}
		ranks[rank] = PromoteTypes(ranks[rank], dtype)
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

var spellings = strings.NewReplacer("complex<f32>", "complex64", "complex<f64>", "complex128", "bf", "bfloat", "f", "float", "ui", "uint", "i", "int")

// NameOf returns PyTorch's name for a dtype that has matmuls.
func NameOf(dtype hlo.DType) string { return spellings.Replace(dtype.String()) }
