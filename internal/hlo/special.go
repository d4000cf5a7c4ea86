package hlo

// XLA expands these CHLO functions into StableHLO as it compiles.
var (
	asinOp   = define("chlo.asin", DType.IsComplex)
	acosOp   = define("chlo.acos", DType.IsInexact)
	asinhOp  = define("chlo.asinh", DType.IsFloat)
	acoshOp  = define("chlo.acosh", DType.IsFloat)
	atanhOp  = define("chlo.atanh", DType.IsComplex)
	erfinvOp = define("chlo.erf_inv", DType.IsFloat)
)

func (x Value) Erfinv() Value { return erfinvOp.unary(x) }

func (x Value) Asin() Value {
	if x.DType().IsComplex() {
		return complexAsin(x)
	}
	// XLA's own halves the angle, which flushes the smallest ones.
	return x.Atan2(x.Const(1).Sub(x).Mul(x.Add(1)).Sqrt())
}

func (x Value) Acos() Value {
	if x.DType().IsComplex() {
		return complexAcos(x)
	}
	return acosOp.unary(x)
}

func (x Value) Atan() Value {
	if x.DType().IsComplex() {
		return complexAtanh(x.swapped()).swapped()
	}
	return x.Atan2(1)
}

func (x Value) Sinh() Value {
	if x.DType().IsComplex() {
		return complexSinh(x.Real(), x.Imag())
	}
	h := hyperbolicOf(x)
	return h.sinh.Mul(h.scale)
}

func (x Value) Cosh() Value {
	if x.DType().IsComplex() {
		return complexCosh(x.Real(), x.Imag())
	}
	h := hyperbolicOf(x)
	return h.cosh.Mul(h.scale)
}

func (x Value) Asinh() Value {
	if x.DType().IsComplex() {
		return complexAsin(x.swapped()).swapped()
	}
	return asinhOp.unary(x)
}

func (x Value) Acosh() Value {
	if x.DType().IsComplex() {
		return complexAcosh(x)
	}
	return acoshOp.unary(x)
}

func (x Value) Atanh() Value {
	if x.DType().IsComplex() {
		return complexAtanh(x)
	}
	size := x.Abs()
	return size.Add(size).Div(x.Const(1).Sub(size)).Log1p().Mul(0.5).timesSignOf(x)
}
