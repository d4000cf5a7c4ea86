// Package dtype describes the types of elements. One table holds every fact about a type: its size and
// precision, and what StableHLO, PyTorch and PJRT call it.
//
// To add a type, give it a constant and a row here, and an alias in package hlo.
package dtype

import "math"

// DType is an element type.
type DType uint8

// The order matters. The types of one kind are neighbours, and type promotion takes the later of two.
const (
	Invalid DType = iota
	Bool
	Uint8
	Uint16
	Uint32
	Uint64
	Int8
	Int16
	Int32
	Int64
	Float8E5M2
	Float8E4M3FN
	Float8E5M2FNUZ
	Float8E4M3FNUZ
	Float8E8M0FNU
	Float16
	BFloat16
	Float32
	Float64
	Complex64
	Complex128
)

// facts is one row of the table.
type facts struct {
	stableHLOName, torchName string
	// torchCode is a value of c10::ScalarType, and pjrtCode one of PJRT_Buffer_Type.
	torchCode, pjrtCode int
	size                int
	// Only real floats have these two.
	significandBits int
	largest         float64
}

var table = [...]facts{
	Invalid:        {"invalid", "invalid", -1, 0, 0, 0, 0},
	Bool:           {"i1", "bool", 11, 1, 1, 0, 0},
	Uint8:          {"ui8", "uint8", 0, 6, 1, 0, 0},
	Uint16:         {"ui16", "uint16", 27, 7, 2, 0, 0},
	Uint32:         {"ui32", "uint32", 28, 8, 4, 0, 0},
	Uint64:         {"ui64", "uint64", 29, 9, 8, 0, 0},
	Int8:           {"i8", "int8", 1, 2, 1, 0, 0},
	Int16:          {"i16", "int16", 2, 3, 2, 0, 0},
	Int32:          {"i32", "int32", 3, 4, 4, 0, 0},
	Int64:          {"i64", "int64", 4, 5, 8, 0, 0},
	Float8E5M2:     {"f8E5M2", "float8_e5m2", 23, 16, 1, 3, 57344},
	Float8E4M3FN:   {"f8E4M3FN", "float8_e4m3fn", 24, 17, 1, 4, 448},
	Float8E5M2FNUZ: {"f8E5M2FNUZ", "float8_e5m2fnuz", 25, 19, 1, 3, 57344},
	Float8E4M3FNUZ: {"f8E4M3FNUZ", "float8_e4m3fnuz", 26, 20, 1, 4, 240},
	Float8E8M0FNU:  {"f8E8M0FNU", "float8_e8m0fnu", 44, 28, 1, 1, 0x1p127},
	Float16:        {"f16", "float16", 5, 10, 2, 11, 65504},
	BFloat16:       {"bf16", "bfloat16", 15, 13, 2, 8, 0x1.fep127},
	Float32:        {"f32", "float32", 6, 11, 4, 24, math.MaxFloat32},
	Float64:        {"f64", "float64", 7, 12, 8, 53, math.MaxFloat64},
	Complex64:      {"complex<f32>", "complex64", 9, 14, 8, 0, 0},
	Complex128:     {"complex<f64>", "complex128", 10, 15, 16, 0, 0},
}

// String returns StableHLO's name for the type, such as "bf16".
func (d DType) String() string { return table[d].stableHLOName }

// TorchName returns PyTorch's name for the type, such as "bfloat16".
func (d DType) TorchName() string { return table[d].torchName }

// TorchCode returns the type's value of c10::ScalarType.
func (d DType) TorchCode() int { return table[d].torchCode }

// PJRTCode returns the type's value of PJRT_Buffer_Type.
func (d DType) PJRTCode() int { return table[d].pjrtCode }

// Size returns the bytes in one element.
func (d DType) Size() int { return table[d].size }

// SignificandBits returns the precision of a real float, with its implicit leading bit. Other types have none.
func (d DType) SignificandBits() int { return table[d].significandBits }

// LargestFloat returns the largest finite value of a real float, and zero for any other type.
func (d DType) LargestFloat() float64 { return table[d].largest }

func (d DType) IsUnsigned() bool { return d >= Uint8 && d <= Uint64 }
func (d DType) IsSigned() bool   { return d >= Int8 && d <= Int64 }
func (d DType) IsInteger() bool  { return d >= Uint8 && d <= Int64 }
func (d DType) IsFloat() bool    { return d >= Float8E5M2 && d <= Float64 }
func (d DType) IsFloat8() bool   { return d.IsFloat() && d.Size() == 1 }
func (d DType) IsComplex() bool  { return d == Complex64 || d == Complex128 }

// IsInexact reports whether the type is a float or a complex.
func (d DType) IsInexact() bool { return d.IsFloat() || d.IsComplex() }

// Real returns the type of a complex type's parts, and any other type unchanged.
func (d DType) Real() DType {
	switch d {
	case Complex64:
		return Float32
	case Complex128:
		return Float64
	}
	return d
}

// Double returns Complex128 for a complex type, and Float64 for any other.
func (d DType) Double() DType {
	if d.IsComplex() {
		return Complex128
	}
	return Float64
}

// Complex returns the narrowest complex type that holds d.
func (d DType) Complex() DType {
	if d.Real() == Float64 {
		return Complex128
	}
	return Complex64
}
