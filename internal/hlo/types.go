package hlo

import (
	"slices"
	"strconv"
)

// DType is an element type.
type DType uint8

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
	Float16
	BFloat16
	Float32
	Float64
	Complex64
	Complex128
)

var dtypes = [...]struct {
	name string
	size int
}{
	Invalid: {"invalid", 0}, Bool: {"i1", 1},
	Uint8: {"ui8", 1}, Uint16: {"ui16", 2}, Uint32: {"ui32", 4}, Uint64: {"ui64", 8},
	Int8: {"i8", 1}, Int16: {"i16", 2}, Int32: {"i32", 4}, Int64: {"i64", 8},
	Float8E5M2: {"f8E5M2", 1}, Float8E4M3FN: {"f8E4M3FN", 1},
	Float8E5M2FNUZ: {"f8E5M2FNUZ", 1}, Float8E4M3FNUZ: {"f8E4M3FNUZ", 1},
	Float16: {"f16", 2}, BFloat16: {"bf16", 2}, Float32: {"f32", 4}, Float64: {"f64", 8},
	Complex64: {"complex<f32>", 8}, Complex128: {"complex<f64>", 16},
}

// String returns StableHLO's name for the type.
func (d DType) String() string { return dtypes[d].name }

// Size returns the bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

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

// Complex returns the narrowest complex type that holds d.
func (d DType) Complex() DType {
	if d.Real() == Float64 {
		return Complex128
	}
	return Complex64
}

// Unsigned returns the unsigned integer type of the given size in bytes.
func Unsigned(size int) DType {
	return [...]DType{1: Uint8, 2: Uint16, 4: Uint32, 8: Uint64}[size]
}

// Type is the type of an array. Dims is never modified, so types may share it.
type Type struct {
	DType DType
	Dims  []int
}

func (t Type) Elements() int { return Product(t.Dims) }
func (t Type) Bytes() int    { return t.Elements() * t.DType.Size() }

func (t Type) Equal(other Type) bool {
	return t.DType == other.DType && slices.Equal(t.Dims, other.Dims)
}

// String returns the type in StableHLO's syntax.
func (t Type) String() string {
	text := []byte("tensor<")
	for _, size := range t.Dims {
		text = append(strconv.AppendInt(text, int64(size), 10), 'x')
	}
	return string(text) + t.DType.String() + ">"
}
