package hlo

// XLA takes a denormal float for zero, even where it only compares. Ops that only compare or choose therefore
// work on a float's bits.

// UnflushedName is that of the composite that chooses between two ways to one result. Its first operand was computed
// on Float64 numbers, and its second on their bits. Its body takes the second. A TPU has no denormals of that type,
// and no cheap way to its bits, and so takes the first.
const UnflushedName = "unflushed"

// Unflushed returns the result of onBits, or that of plain if a dtype needs no such care.
func Unflushed(dtype DType, plain, onBits func() Value) Value {
	switch dtype {
	case BFloat16, Float32:
		return onBits()
	case Float64:
		return Composite(UnflushedName, nil, []Value{plain(), onBits()}, func(ways []Value) []Value { return ways[1:] })[0]
	}
	// The other floats are compared as Float32, in which none of their values is denormal.
	return plain()
}

// IsNonZero is true for a denormal too.
func (x Value) IsNonZero() Value {
	if x.DType().IsComplex() {
		return x.Real().IsNonZero().Or(x.Imag().IsNonZero())
	}
	return Unflushed(x.DType(), func() Value { return x.Ne(0) }, func() Value { return x.MagnitudeBits().Ne(0) })
}

// SignedBits returns a float's bits as a signed integer.
func (x Value) SignedBits() Value {
	return x.Bitcast([...]DType{1: Int8, 2: Int16, 4: Int32, 8: Int64}[x.DType().Size()])
}

// MagnitudeBits is SignedBits without the sign. If LLVM knew the mask, it would turn a comparison of the result
// back into one of floats. So the mask goes through a product of constants, which fences hide.
func (x Value) MagnitudeBits() Value {
	bits := x.SignedBits()
	zero := x.b.Float(Float32, 0).Square().Convert(Int32).Convert(bits.DType())
	return bits.And(x.b.Greatest(bits.DType()).Or(zero))
}
