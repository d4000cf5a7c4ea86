package hlo

import (
	"slices"
)

// These name the composites of linear algebra. Each takes a batch of matrices that is not empty.
const (
	// CholeskyName reads the lower triangle. It gives the lower factor, and LAPACK's info.
	CholeskyName = "cholesky"
	// LUName gives L and U packed together, the row that each step took for its pivot, and the resulting order of the rows.
	LUName = "lu"
	// TriangularSolveName is Value.SolveTriangular.
	TriangularSolveName = "triangular_solve"
	// QRName has the results of Value.QR.
	QRName = "qr"
	// BasisName takes those, and the leading columns of an identity. It gives as many columns of Q.
	BasisName = "householder_product"
	// EighName gives the rising eigenvalues of a Hermitian matrix, and then its eigenvectors, if it has a second result.
	EighName = "eigh"
	// SVDName gives the falling singular values, and then U and the adjoint of V, if it has three results.
	SVDName = "svd"
)

// These primitives work on the matrices in the last two dimensions, and XLA expands them into loops.
var (
	choleskyOp   = &primitive{name: "stablehlo.cholesky", pad: padSquare}
	triangularOp = &primitive{name: "stablehlo.triangular_solve", pad: padSquare}
	qrOp         = &primitive{name: "stablehlo.custom_call"}
	builtinOp    = &primitive{name: "stablehlo.custom_call", form: "builtin", pad: padOpaque}
	fourierOp    = &primitive{name: "stablehlo.fft", pad: padFourier}
)

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { qrOp.pad = padQR }

// The square matrix is continued by the identity, and any right-hand side by zeros.
func padSquare(p *padder, in *instr, operands []Value) []Value {
	x, last := operands[0], operands[0].Rank()-1
	operands[0] = p.masked(in.operands[0], x.AllDims(), x.Iota(last).Eq(x.Iota(last-1)).Convert(x.DType()))
	if len(operands) > 1 {
		operands[1] = p.masked(in.operands[1], x.AllDims(), 0)
	}
	return padAlike(p, in, operands)
}

// Rows and columns of zeros change no reflection.
func padQR(p *padder, in *instr, operands []Value) []Value {
	packed, scales := p.masked(in.operands[0], operands[0].AllDims(), 0).QR()
	return []Value{packed, scales}
}

func padFourier(p *padder, in *instr, operands []Value) []Value {
	p.requireFixed(in.operands[0], -1)
	p.requireFixed(p.id, -1)
	return padAlike(p, in, operands)
}

// matrices returns the batch dimensions, rows and columns of x.
func (x Value) matrices() (batch []int, rows, columns int) {
	rank := x.Rank()
	require(rank >= 2 && x.DType().IsInexact() && x.DType().Size() >= 4, "%v holds no matrices to factor", x.Type())
	return x.Dims()[:rank-2], x.Dim(rank - 2), x.Dim(rank - 1)
}

func (x Value) squares() (batch []int, size int) {
	batch, rows, columns := x.matrices()
	require(rows == columns, "%v is not square", x.Type())
	return batch, rows
}

// Cholesky factors the lower triangle of x. The rest of the result is arbitrary, and its diagonal
// is all positive only if x is positive definite.
func (x Value) Cholesky() Value {
	x.squares()
	return x.b.emit(instr{prim: choleskyOp, typ: x.Type(), attributes: Attributes{BoolAttribute("lower", true)}}, x)
}

// Triangle says which part of a matrix is read. With Unit, the diagonal is taken to be ones.
type Triangle struct{ Lower, Unit bool }

// SolveTriangular returns the solution of x @ solution = y.
func (x Value) SolveTriangular(y Value, t Triangle) Value {
	batch, size := x.squares()
	otherBatch, rows, _ := y.matrices()
	require(x.DType() == y.DType() && slices.Equal(batch, otherBatch) && rows == size, "%v and %v are no linear system", x.Type(), y.Type())
	attributes := Attributes{
		BoolAttribute("left_side", true), BoolAttribute("lower", t.Lower), BoolAttribute("unit_diagonal", t.Unit),
		enumAttribute("transpose_a", "transpose", "NO_TRANSPOSE"),
	}
	if y.IsEmpty() {
		return y
	}
	return Composite(TriangularSolveName, attributes, []Value{x, y}, func(v []Value) []Value {
		return []Value{v[0].b.emit(instr{prim: triangularOp, typ: y.Type(), attributes: attributes}, v...)}
	})[0]
}

// Builtin calls a function that XLA itself knows by name.
func Builtin(name, options string, results []Type, operands ...Value) []Value {
	attributes := Attributes{TextAttribute("call_target_name", name), TextAttribute("backend_config", options)}
	return operands[0].b.emitMany(instr{prim: builtinOp, attributes: attributes}, results, operands...)
}

// QR is LAPACK's geqrf: R with the Householder vectors below it, and their scales.
func (x Value) QR() (packed, scales Value) {
	batch, rows, columns := x.matrices()
	types := []Type{x.Type(), {x.DType(), slices.Concat(batch, []int{min(rows, columns)})}}
	results := x.b.emitMany(instr{prim: qrOp, attributes: Attributes{TextAttribute("call_target_name", "Qr")}}, types, x)
	return results[0], results[1]
}

// FFT returns the Fourier transform along the last dimension. Real input gives the frequencies that
// are not negative. It takes single precision only, since not every backend has more.
func (x Value) FFT() Value {
	last := x.Rank() - 1
	require(x.DType().Real() == Float32 && x.Dim(last) > 0, "%v has no FFT", x.Type())
	kind, dims := "FFT", x.Dims()
	if !x.DType().IsComplex() {
		kind, dims = "RFFT", With(dims, last, x.Dim(last)/2+1)
	}
	attributes := Attributes{enumAttribute("fft_type", "fft_type", kind), IntsAttribute("fft_length", x.Dims()[last:])}
	return x.b.emit(instr{prim: fourierOp, typ: Type{Complex64, dims}, attributes: attributes}, x)
}
