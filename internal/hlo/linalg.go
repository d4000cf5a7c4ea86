package hlo

import (
	"fmt"
	"slices"
)

// These primitives work on the matrices in the last two dimensions, and XLA expands them into loops.
var (
	choleskyOp   = &primitive{name: "stablehlo.cholesky", attributes: verbatim}
	triangularOp = &primitive{name: "stablehlo.triangular_solve", attributes: verbatim}
	customCallOp = &primitive{name: "stablehlo.custom_call", attributes: verbatim}
	fourierOp    = &primitive{name: "stablehlo.fft", attributes: verbatim}
)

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
	return x.b.emit(instr{prim: choleskyOp, typ: x.Type(), text: "lower = true"}, x)
}

// Triangle says which part of a matrix is read. With Unit, the diagonal is taken to be ones.
type Triangle struct{ Lower, Unit bool }

// SolveTriangular returns the solution of x @ solution = y.
func (x Value) SolveTriangular(y Value, t Triangle) Value {
	batch, size := x.squares()
	otherBatch, rows, _ := y.matrices()
	require(x.DType() == y.DType() && slices.Equal(batch, otherBatch) && rows == size, "%v and %v are no linear system", x.Type(), y.Type())
	text := fmt.Sprintf("left_side = true, lower = %t, unit_diagonal = %t, transpose_a = #stablehlo<transpose NO_TRANSPOSE>", t.Lower, t.Unit)
	return x.b.emit(instr{prim: triangularOp, typ: y.Type(), text: text}, x, y)
}

// QR is LAPACK's geqrf: R with the Householder vectors below it, and their scales.
func (x Value) QR() (packed, scales Value) {
	batch, rows, columns := x.matrices()
	types := []Type{x.Type(), {x.DType(), slices.Concat(batch, []int{min(rows, columns)})}}
	results := x.b.emitMany(instr{prim: customCallOp, text: `call_target_name = "Qr"`}, types, x)
	return results[0], results[1]
}

// FFT returns the Fourier transform along the last dimension. Real input gives the frequencies that
// are not negative. A TPU has it in single precision only.
func (x Value) FFT() Value {
	last := x.Rank() - 1
	require(x.DType().Real() == Float32 && x.Dim(last) > 0, "%v has no FFT", x.Type())
	kind, dims := "FFT", x.Dims()
	if !x.DType().IsComplex() {
		kind, dims = "RFFT", With(dims, last, x.Dim(last)/2+1)
	}
	text := fmt.Sprintf("fft_type = #stablehlo<fft_type %s>, fft_length = %s", kind, array(x.Dims()[last:]))
	return x.b.emit(instr{prim: fourierOp, typ: Type{Complex64, dims}, text: text}, x)
}
