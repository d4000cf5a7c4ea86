package hlo

// XLA expands these CHLO functions into StableHLO as it compiles.
var (
	asinOp    = define("chlo.asin", DType.IsInexact)
	acosOp    = define("chlo.acos", DType.IsInexact)
	sinhOp    = define("chlo.sinh", DType.IsFloat)
	coshOp    = define("chlo.cosh", DType.IsFloat)
	asinhOp   = define("chlo.asinh", DType.IsFloat)
	acoshOp   = define("chlo.acosh", DType.IsInexact)
	atanhOp   = define("chlo.atanh", DType.IsInexact)
	erfinvOp  = define("chlo.erf_inv", DType.IsFloat)
	lgammaOp  = define("chlo.lgamma", DType.IsFloat)
	digammaOp = define("chlo.digamma", DType.IsFloat)
)

func (x Value) Asin() Value    { return asinOp.unary(x) }
func (x Value) Acos() Value    { return acosOp.unary(x) }
func (x Value) Sinh() Value    { return sinhOp.unary(x) }
func (x Value) Cosh() Value    { return coshOp.unary(x) }
func (x Value) Asinh() Value   { return asinhOp.unary(x) }
func (x Value) Acosh() Value   { return acoshOp.unary(x) }
func (x Value) Atanh() Value   { return atanhOp.unary(x) }
func (x Value) Erfinv() Value  { return erfinvOp.unary(x) }
func (x Value) Lgamma() Value  { return lgammaOp.unary(x) }
func (x Value) Digamma() Value { return digammaOp.unary(x) }
