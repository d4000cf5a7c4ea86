package hlo

import (
	"encoding/binary"
	"fmt"
	"math"
)

var (
	// A constant's text holds its elements as little-endian bytes.
	constantOp = &primitive{name: "stablehlo.constant", pad: padConstant, render: func(_ *Func, in *instr) string {
		if in.text == "" {
			return fmt.Sprintf("value = dense<> : %v", in.typ)
		}
		return fmt.Sprintf(`value = dense<"0x%X"> : %v`, in.text, in.typ)
	}}
	iotaOp = &primitive{name: "stablehlo.iota", render: axis("iota_dimension"), pad: padAlike}
	// A size is a constant in an exact program, and a run-time argument in a padded one.
	sizeOp = &primitive{name: "stablehlo.constant", form: "size", pad: padSize, render: func(f *Func, in *instr) string {
		return fmt.Sprintf("value = dense<%d> : tensor<i64>", f.instrs[in.operands[0]].typ.Dims[in.ints[0][0]])
	}}
)

// The same bytes are other rows at another width, so only a vector's length may be a variable.
func padConstant(p *padder, in *instr, _ []Value) []Value {
	if rank := len(in.typ.Dims); rank > 1 && in.text != "" {
		p.requireFixed(p.id, Range(0, rank)...)
	}
	return []Value{p.b.append(*in)}
}

func padSize(p *padder, in *instr, _ []Value) []Value {
	return []Value{p.size(in.operands[0], in.ints[0][0]).Convert(Int64)}
}

// Literal returns a constant array, given its elements as little-endian bytes in row-major order.
func (b *Builder) Literal(t Type, data []byte) Value {
	require(len(data) == t.Bytes(), "%v cannot hold %d bytes", t, len(data))
	if t.DType == Bool {
		// MLIR versions disagree on how bytes hold booleans.
		return b.Literal(Type{Uint8, t.Dims}, data).Convert(Bool)
	}
	return b.emit(instr{prim: constantOp, typ: t, text: string(data)})
}

// Bits returns the scalar whose representation is the low bytes of bits.
func (b *Builder) Bits(dtype DType, bits uint64) Value {
	return b.Literal(Type{DType: dtype}, binary.LittleEndian.AppendUint64(nil, bits)[:dtype.Size()])
}

// Int returns a scalar of any type. Integer types keep the low bits of value.
func (b *Builder) Int(dtype DType, value int) Value {
	if dtype.IsInteger() {
		return b.Bits(dtype, uint64(value))
	}
	return b.Float(dtype, float64(value))
}

// Float returns a scalar of any type.
func (b *Builder) Float(dtype DType, value float64) Value {
	switch {
	case dtype == Bool && value != 0:
		return b.Bits(Bool, 1)
	case dtype == Bool || dtype.IsInteger():
		return b.Bits(dtype, uint64(int64(value)))
	case dtype.Real() == Float64:
		return b.Bits(Float64, math.Float64bits(value)).Convert(dtype)
	}
	return b.Bits(Float32, uint64(math.Float32bits(float32(value)))).Convert(dtype)
}

// Lowest returns the scalar that no other of its type is below.
func (b *Builder) Lowest(dtype DType) Value {
	switch {
	case dtype.IsSigned():
		return b.Bits(dtype, 1<<(8*dtype.Size()-1))
	case dtype.IsInexact():
		return b.Float(dtype, math.Inf(-1))
	}
	return b.Int(dtype, 0)
}

// Greatest returns the scalar that no other of its type is above.
func (b *Builder) Greatest(dtype DType) Value {
	if dtype.IsInexact() {
		return b.Lowest(dtype).Neg()
	}
	return b.Lowest(dtype).Not()
}

// Zeros returns an array of zeros.
func (b *Builder) Zeros(dtype DType, dims ...int) Value { return b.Int(dtype, 0).BroadcastTo(dims) }

// Iota returns an array in which each element is its own index along dim.
func (b *Builder) Iota(dtype DType, dims []int, dim int) Value {
	require(dim >= 0 && dim < len(dims) && dtype.IsInteger(), "no iota of %v along dimension %d of %v", dtype, dim, dims)
	return b.emit(instr{prim: iotaOp, typ: Type{dtype, dims}, ints: [][]int{{dim}}})
}

// Iota returns the Int32 index along dim of each element of x.
func (x Value) Iota(dim int) Value { return x.b.Iota(Int32, x.Dims(), dim) }

// Size returns the product of the given sizes of x, as an Int64 scalar. Use it wherever a size is
// a number in a formula: unlike a Go constant, it stays true when x is padded.
func (x Value) Size(dims ...int) Value {
	x.requireDims(dims...)
	size := x.b.Int(Int64, 1)
	for _, d := range dims {
		size = size.Mul(x.b.emit(instr{prim: sizeOp, typ: Type{DType: Int64}, ints: [][]int{{d}}}, x))
	}
	return size
}

// Positions returns each element's row-major position in an array of the given dimensions.
func (b *Builder) Positions(dtype DType, dims []int) Value {
	positions := b.Zeros(dtype, dims...)
	for d := range dims {
		index := b.Iota(dtype, dims, d)
		positions = positions.Mul(index.Size(d).Convert(dtype)).Add(index)
	}
	return positions
}
