package cpu

import (
	"math"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
)

// A call into LAPACK takes about as long as this many products, however small its matrix.
const productsPerCall = 1 << 12

// lapackKernels gives the factorisations to LAPACK. It works on the true part of a padded matrix, and never reads the rest.
type lapackKernels struct{ threads int }

func (k lapackKernels) table() target.Kernels {
	return target.Kernels{
		hlo.CholeskyName: k.cholesky, hlo.LUName: k.lu, hlo.TriangularSolveName: k.triangularSolve,
		hlo.QRName: k.qr, hlo.BasisName: k.basis, hlo.EighName: k.eigh, hlo.SVDName: k.svd,
	}
}

// sizeOf returns the true size of a dimension of an operand, which is counted from the end.
func sizeOf(in hlo.Instr, operands []hlo.Value, operand, fromEnd int) hlo.Value {
	x := operands[operand]
	if size := in.TrueSize(operands, operand, x.Rank()-fromEnd); size.Exists() {
		return size
	}
	return x.Builder().Int(hlo.Int32, x.Dim(x.Rank()-fromEnd))
}

// on returns the call of a routine for the matrices of one operand.
func (k lapackKernels) on(in hlo.Instr, operands []hlo.Value, operand int, routine onednn.Routine, letters string) onednn.Factorisation {
	a := operands[operand]
	rows, columns, batch := a.Dim(a.Rank()-2), a.Dim(a.Rank()-1), hlo.Product(a.Dims()[:a.Rank()-2])
	m, n := sizeOf(in, operands, operand, 2), sizeOf(in, operands, operand, 1)
	f := onednn.Factorisation{Routine: routine, Letters: letters, Sizes: [3]hlo.Value{m, n, n}, Tiles: 1, ThreadsInEach: 1}
	threads := min(max(batch*(rows*columns*max(rows, columns)+productsPerCall)/minProductsPerThread, 1), k.threads)
	if batch >= threads {
		f.Tiles = threads
	} else {
		f.ThreadsInEach = threads
	}
	return f
}

func (k lapackKernels) cholesky(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	results := k.on(in, operands, 0, onednn.Potrf, "L").Call(in.Results(), operands[0])
	last := results[0].Rank() - 1
	results[0] = results[0].Iota(last-1).Ge(results[0].Iota(last)).Select(results[0], 0)
	return results
}

func (k lapackKernels) lu(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	return k.on(in, operands, 0, onednn.Getrf, "").Call(in.Results(), operands[0])
}

func (k lapackKernels) triangularSolve(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	letters := []byte("UN")
	if in.Attributes().Bool("lower") {
		letters[0] = 'L'
	}
	if in.Attributes().Bool("unit_diagonal") {
		letters[1] = 'U'
	}
	return k.on(in, operands, 1, onednn.Trsm, string(letters)).Call(in.Results(), operands[1], operands[0])
}

func (k lapackKernels) qr(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	return k.on(in, operands, 0, onednn.Geqrf, "").Call(in.Results(), operands[0])
}

func (k lapackKernels) basis(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	f := k.on(in, operands, 2, onednn.Orgqr, "")
	f.Sizes[2] = sizeOf(in, operands, 1, 1)
	return f.Call(in.Results(), operands[0].Resize(operands[2].Dims()), operands[1])
}

func (k lapackKernels) eigh(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	types, job := in.Results(), "V"
	if len(types) == 1 {
		types, job = append(types, operands[0].Type()), "N"
	}
	return ifFinite(in, operands, k.on(in, operands, 0, onednn.Syevd, job), types)
}

func (k lapackKernels) svd(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	a, types, job := operands[0], in.Results(), "S"
	if len(types) == 1 {
		unused := hlo.Type{DType: a.DType(), Dims: a.Dims()[:a.Rank()-2]}
		types, job = append(types, unused, unused), "N"
	} else if in.Attributes().Bool("full") {
		job = "A"
	}
	return ifFinite(in, operands, k.on(in, operands, 0, onednn.Gesdd, job), types)
}

// ifFinite calls an iterative routine, which would print a complaint of a matrix that is not finite. The results of such
// a matrix are NaN, as are those of one that does not converge.
func ifFinite(in hlo.Instr, operands []hlo.Value, f onednn.Factorisation, types []hlo.Type) []hlo.Value {
	a := in.ZeroPadded(operands)[0]
	batch := hlo.Range(0, a.Rank()-2)
	isFinite := a.Real().IsFinite().And(a.Imag().IsFinite()).All(a.Rank()-2, a.Rank()-1)
	info := hlo.Type{DType: hlo.Int32, Dims: isFinite.Dims()}
	results := f.Call(append(types, info), isFinite.BroadcastIn(a.Dims(), batch...).Select(a, 0))
	isGood := isFinite.And(results[len(types)].Eq(0))
	results = results[:len(in.Results())]
	for i, x := range results {
		results[i] = isGood.BroadcastIn(x.Dims(), batch...).Select(x, math.NaN())
	}
	return results
}
