package hlo

import (
	"fmt"
	"math"
	"slices"
)

// Operand is a Value, or a Go int or float64 that takes the element type of the other operand.
// Operands of elementwise primitives broadcast as in NumPy, but are never promoted.
type Operand any

// Const returns the operand as a Value. A Go number becomes a scalar of x's element type.
func (x Value) Const(operand Operand) Value {
	switch operand := operand.(type) {
	case Value:
		return operand
	case int:
		return x.b.Int(x.DType(), operand)
	case float64:
		return x.b.Float(x.DType(), operand)
	}
	panic(fmt.Sprintf("hlo: an operand has type %T", operand))
}

// Full returns an array of x's type in which every element is value.
func (x Value) Full(value Operand) Value { return x.Const(value).BroadcastTo(x.Dims()) }

// domain is the set of element types on which a primitive is defined.
type domain func(DType) bool

func anyType(DType) bool    { return true }
func numeric(d DType) bool  { return d != Bool }
func ordered(d DType) bool  { return !d.IsComplex() }
func realType(d DType) bool { return d.IsInteger() || d.IsFloat() }
func bitwise(d DType) bool  { return d == Bool || d.IsInteger() }
func signed(d DType) bool   { return d.IsSigned() || d.IsFloat() }

type elementwise struct {
	primitive
	accepts domain
}

func define(name string, accepts domain) *elementwise {
	return &elementwise{primitive{name: name, pad: padAlike, isElementwise: true}, accepts}
}

// apply computes the primitive. A result type of Invalid stands for the operands' own.
func (e *elementwise) apply(result DType, attributes Attributes, operands ...Value) Value {
	dtype := operands[0].DType()
	require(e.accepts(dtype), "%s is not defined on %v", e.name, dtype)
	for _, x := range operands[1:] {
		require(x.DType() == dtype, "%s got both %v and %v", e.name, dtype, x.DType())
	}
	if result == Invalid {
		result = dtype
	}
	operands = Broadcast(operands...)
	return operands[0].b.emit(instr{prim: &e.primitive, typ: Type{result, operands[0].Dims()}, attributes: attributes}, operands...)
}

func (e *elementwise) unary(x Value) Value             { return e.apply(Invalid, nil, x) }
func (e *elementwise) binary(x Value, y Operand) Value { return e.apply(Invalid, nil, x, x.Const(y)) }

var (
	absOp      = define("stablehlo.abs", signed)
	negOp      = define("stablehlo.negate", numeric)
	signOp     = define("stablehlo.sign", signed)
	notOp      = define("stablehlo.not", bitwise)
	floorOp    = define("stablehlo.floor", DType.IsFloat)
	ceilOp     = define("stablehlo.ceil", DType.IsFloat)
	roundOp    = define("stablehlo.round_nearest_even", DType.IsFloat)
	finiteOp   = define("stablehlo.is_finite", DType.IsFloat)
	expOp      = define("stablehlo.exponential", DType.IsFloat)
	expm1Op    = define("stablehlo.exponential_minus_one", DType.IsFloat)
	logOp      = define("stablehlo.log", DType.IsFloat)
	log1pOp    = define("stablehlo.log_plus_one", DType.IsFloat)
	logisticOp = define("stablehlo.logistic", DType.IsFloat)
	sqrtOp     = define("stablehlo.sqrt", DType.IsFloat)
	rsqrtOp    = define("stablehlo.rsqrt", DType.IsFloat)
	sinOp      = define("stablehlo.sine", DType.IsFloat)
	cosOp      = define("stablehlo.cosine", DType.IsFloat)
	tanOp      = define("stablehlo.tan", DType.IsFloat)
	tanhOp     = define("stablehlo.tanh", DType.IsFloat)
	erfOp      = define("chlo.erf", DType.IsFloat)
	realOp     = define("stablehlo.real", DType.IsComplex)
	imagOp     = define("stablehlo.imag", DType.IsComplex)
	convertOp  = define("stablehlo.convert", anyType)

	addOp        = define("stablehlo.add", anyType)
	subOp        = define("stablehlo.subtract", numeric)
	mulOp        = define("stablehlo.multiply", anyType)
	divOp        = define("stablehlo.divide", realType)
	remOp        = define("stablehlo.remainder", realType)
	powOp        = define("stablehlo.power", DType.IsFloat)
	atan2Op      = define("stablehlo.atan2", DType.IsFloat)
	maxOp        = define("stablehlo.maximum", ordered)
	minOp        = define("stablehlo.minimum", ordered)
	andOp        = define("stablehlo.and", bitwise)
	orOp         = define("stablehlo.or", bitwise)
	xorOp        = define("stablehlo.xor", bitwise)
	shiftLeftOp  = define("stablehlo.shift_left", DType.IsInteger)
	shiftSignOp  = define("stablehlo.shift_right_arithmetic", DType.IsSigned)
	shiftZerosOp = define("stablehlo.shift_right_logical", DType.IsUnsigned)
	complexOp    = define("stablehlo.complex", func(d DType) bool { return d == Float32 || d == Float64 })

	compareOp = define("stablehlo.compare", anyType)
	selectOp  = &primitive{name: "stablehlo.select", pad: padAlike}
	bitcastOp = &primitive{name: "stablehlo.bitcast_convert", pad: padBitcast}
)

func (x Value) Neg() Value    { return negOp.unary(x) }
func (x Value) Not() Value    { return notOp.unary(x) }
func (x Value) Floor() Value  { return floorOp.unary(x) }
func (x Value) Ceil() Value   { return ceilOp.unary(x) }
func (x Value) Square() Value { return x.Mul(x) }
func (x Value) Sign() Value   { return x.onParts(signOp, complexSign) }
func (x Value) Exp() Value    { return x.onParts(expOp, complexExp) }
func (x Value) Expm1() Value  { return x.onParts(expm1Op, complexExpm1) }
func (x Value) Log() Value    { return x.onParts(logOp, complexLog) }
func (x Value) Sqrt() Value   { return x.onParts(sqrtOp, complexSqrt) }
func (x Value) Tanh() Value   { return x.onParts(tanhOp, complexTanh) }

func (x Value) Log1p() Value {
	if x.DType() != Float64 {
		return x.onParts(log1pOp, complexLog1p)
	}
	// XLA's series loses seven bits towards -0.41, where it ends. 1 + x is all but exact there.
	return x.Lt(-0.3).Select(x.Add(1).Log(), log1pOp.unary(x))
}

func (x Value) Sin() Value {
	return x.onParts(sinOp, func(re, im Value) Value { return complexSinh(im, re).swapped() })
}

func (x Value) Cos() Value {
	return x.onParts(cosOp, func(re, im Value) Value { return complexCosh(im.Neg(), re) })
}

func (x Value) Tan() Value {
	return x.onParts(tanOp, func(re, im Value) Value { return complexTanh(im, re).swapped() })
}

func (x Value) Rsqrt() Value {
	return x.onParts(rsqrtOp, func(re, im Value) Value { return x.Const(1).Div(complexSqrt(re, im)) })
}

func (x Value) Logistic() Value {
	return x.onParts(logisticOp, func(re, im Value) Value { return x.Const(1).Div(complexExp(re.Neg(), im.Neg()).Add(1)) })
}

// Erf is exactly one in its tails. XLA's own stops a rounding short of that, which GELU would multiply by x.
func (x Value) Erf() Value {
	saturation := 3.92
	if x.DType() == Float64 {
		saturation = 5.93
	}
	return x.Gt(saturation).Select(1, x.Lt(-saturation).Select(-1, erfOp.unary(x)))
}

// Round rounds halves to the even neighbour.
func (x Value) Round() Value { return roundOp.unary(x) }

func (x Value) IsNaN() Value    { return x.Ne(x) }
func (x Value) IsFinite() Value { return finiteOp.apply(Bool, nil, x) }

func (x Value) Abs() Value {
	if x.DType().IsUnsigned() {
		return x
	}
	return x.onParts(absOp, Value.Hypot)
}

// Add and Mul are "or" and "and" on booleans.
func (x Value) Add(y Operand) Value { return addOp.binary(x, y) }
func (x Value) Sub(y Operand) Value { return subOp.binary(x, y) }

func (x Value) Mul(y Operand) Value {
	if x.DType().IsComplex() {
		return complexProduct(x, x.Const(y))
	}
	return mulOp.binary(x, y)
}

// Div truncates integers, and Rem has the sign of x. An integer over zero gives -1, with x left over.
func (x Value) Div(y Operand) Value {
	if x.DType().IsComplex() {
		return complexQuotient(x, x.Const(y))
	}
	return x.divided(divOp, y, -1)
}

func (x Value) Rem(y Operand) Value { return x.divided(remOp, y, x) }

// divided never shows XLA an integer zero as the divisor: its compiler dies if it folds one.
func (x Value) divided(op *elementwise, y, overZero Operand) Value {
	if constant, isInt := y.(int); !x.DType().IsInteger() || isInt && constant != 0 {
		return op.binary(x, y)
	}
	isZero := x.Const(y).Eq(0)
	return isZero.Select(overZero, op.binary(x, isZero.Select(1, x.Const(y))))
}

// Max and Min propagate NaN.
func (x Value) Max(y Operand) Value { return maxOp.binary(x, y) }
func (x Value) Min(y Operand) Value { return minOp.binary(x, y) }

func (x Value) Pow(y Operand) Value {
	if x.DType().IsComplex() {
		return complexPower(x, x.Const(y))
	}
	return powOp.binary(x.flushed(), x.Const(y).flushed())
}

func (x Value) Atan2(y Operand) Value     { return atan2Op.binary(x.flushed(), x.Const(y).flushed()) }
func (x Value) And(y Operand) Value       { return andOp.binary(x, y) }
func (x Value) Or(y Operand) Value        { return orOp.binary(x, y) }
func (x Value) Xor(y Operand) Value       { return xorOp.binary(x, y) }
func (x Value) ShiftLeft(y Operand) Value { return shiftLeftOp.binary(x, y) }

// ShiftRight keeps the sign of signed types.
func (x Value) ShiftRight(y Operand) Value {
	if x.DType().IsSigned() {
		return shiftSignOp.binary(x, y)
	}
	return shiftZerosOp.binary(x, y)
}

func (x Value) Eq(y Operand) Value { return x.compare("EQ", y) }
func (x Value) Ne(y Operand) Value { return x.compare("NE", y) }
func (x Value) Lt(y Operand) Value { return x.order("LT", y) }
func (x Value) Le(y Operand) Value { return x.order("LE", y) }
func (x Value) Gt(y Operand) Value { return x.order("GT", y) }
func (x Value) Ge(y Operand) Value { return x.order("GE", y) }

func (x Value) compare(direction string, y Operand) Value {
	return compareOp.apply(Bool, Attributes{enumAttribute("comparison_direction", "comparison_direction", direction)}, x, x.Const(y))
}

func (x Value) order(direction string, y Operand) Value {
	require(ordered(x.DType()), "complex numbers have no order")
	return x.compare(direction, y)
}

// Select picks yes where x is true, and no elsewhere. At least one of them must be a Value.
func (x Value) Select(yes, no Operand) Value {
	typed, ok := yes.(Value)
	if !ok {
		typed = no.(Value)
	}
	operands := Broadcast(x, typed.Const(yes), typed.Const(no))
	require(x.DType() == Bool && operands[1].DType() == operands[2].DType(),
		"select got %v, %v and %v", x.DType(), operands[1].DType(), operands[2].DType())
	return x.b.emit(instr{prim: selectOp, typ: operands[1].Type()}, operands...)
}

// Complex returns the complex numbers with real part x.
func (x Value) Complex(imaginary Operand) Value {
	return complexOp.apply(x.DType().Complex(), nil, x, x.Const(imaginary))
}

// Real, Imag and Conj accept real numbers too.
func (x Value) Real() Value {
	if !x.DType().IsComplex() {
		return x
	}
	return realOp.apply(x.DType().Real(), nil, x)
}

func (x Value) Imag() Value {
	if !x.DType().IsComplex() {
		return x.Full(0)
	}
	return imagOp.apply(x.DType().Real(), nil, x)
}

func (x Value) Conj() Value {
	if !x.DType().IsComplex() {
		return x
	}
	return x.Real().Complex(x.Imag().Neg())
}

// Convert changes the element type as a C cast would.
func (x Value) Convert(to DType) Value {
	switch from := x.DType(); {
	case from == to:
		return x
	case from == Float8E8M0FNU:
		return x.powerOfTwo().Convert(to)
	case to == Float8E8M0FNU:
		return x.Convert(Float32).nearestExponent()
	case to == Bool:
		return x.IsNonZero()
	case to.IsComplex():
		return x.Real().Convert(to.Real()).Complex(x.Imag().Convert(to.Real()))
	case from.IsComplex():
		return x.Real().Convert(to)
	case from.IsFloat() && to.IsInteger() && to.Size() < 4:
		// XLA would saturate where a cast wraps.
		return x.Convert(Int32).Convert(to)
	case from.IsFloat() && to == Uint32:
		return x.Convert(Int64).Convert(to)
	case to.IsFloat() && to.Size() < 4:
		x = x.Convert(Float32).keptFromNaN(to)
	}
	return convertOp.apply(to, nil, x)
}

// CastAsX86 is Convert, but for floats that an integer dtype cannot hold. C leaves those undefined, and XLA
// saturates. x86, and so PyTorch on the host of a TPU, gives the least Int32 or Int64 for them and for NaN.
func (x Value) CastAsX86(to DType) Value {
	if !x.DType().IsInexact() || !to.IsInteger() || to == Uint32 {
		return x.Convert(to)
	}
	x = x.Real()
	if x.DType().Size() < 4 {
		x = x.Convert(Float32)
	}
	switch limit := math.Ldexp(1, 8*to.Size()-1); {
	case to == Uint64:
		return x.Ge(limit).Select(x.Sub(limit).CastAsX86(Int64).Xor(math.MinInt64), x.CastAsX86(Int64)).Convert(to)
	case to == Uint8 && x.DType() == Float64:
		// PyTorch goes through Int64 here, which matters only if the last byte of a large float can be set.
		return x.CastAsX86(Int64).Convert(to)
	case to.Size() < 4:
		return x.CastAsX86(Int32).Convert(to)
	default:
		return x.Lt(limit).Select(x.Convert(to), x.b.Lowest(to))
	}
}

// powerOfTwo returns the Float32 that a Float8E8M0FNU stands for. That type is an exponent alone, and its last code is NaN.
func (x Value) powerOfTwo() Value {
	const half = 1 << 22
	code := x.Bitcast(Uint8).Convert(Uint32)
	return code.ShiftLeft(23).Or(code.Eq(0).Or(code.Eq(255)).Select(code.Const(half), 0)).Bitcast(Float32)
}

// nearestExponent rounds a Float32 to a Float8E8M0FNU. Unlike XLA, PyTorch drops the sign, and has no NaN for zero.
func (x Value) nearestExponent() Value {
	magnitude := x.Bitcast(Uint32).And(math.MaxInt32)
	// The least code stands for half of the least normal float, so the midpoint above it is nearer.
	code := magnitude.Lt(3<<21).Select(0, magnitude.Add(1<<22).ShiftRight(23).Min(255))
	return code.Convert(Uint8).Bitcast(Float8E8M0FNU)
}

// keptFromNaN replaces the numbers that XLA, but not PyTorch, would turn into a float8's NaN: those
// too large for a type without infinities, and those that round to a negative zero that it lacks.
func (x Value) keptFromNaN(to DType) Value {
	switch to {
	case Float8E4M3FN:
		return x.Max(-448).Min(448)
	case Float8E4M3FNUZ:
		return x.Abs().Le(0x1p-11).Select(0, x)
	case Float8E5M2FNUZ:
		return x.Abs().Le(0x1p-18).Select(0, x)
	}
	return x
}

// Bitcast reinterprets the bits. A narrower type adds a last dimension, and a wider one consumes it.
func (x Value) Bitcast(to DType) Value {
	from, dims := x.DType(), x.Dims()
	if from == to {
		return x
	}
	require(realType(from) && realType(to), "no bitcast from %v to %v", from, to)
	switch {
	case to.Size() < from.Size():
		dims = slices.Concat(dims, []int{from.Size() / to.Size()})
	case to.Size() > from.Size():
		require(x.Dim(x.Rank()-1) == to.Size()/from.Size(), "no bitcast from %v to %v", x.Type(), to)
		dims = dims[:len(dims)-1]
	}
	return x.b.emit(instr{prim: bitcastOp, typ: Type{to, dims}}, x)
}

// The dimension that holds the parts of a wider element cannot be padded.
func padBitcast(p *padder, in *instr, operands []Value) []Value {
	if rank := len(in.typ.Dims); rank > operands[0].Rank() {
		p.requireFixed(p.id, -1)
	} else if rank < operands[0].Rank() {
		p.requireFixed(in.operands[0], -1)
	}
	return padAlike(p, in, operands)
}
