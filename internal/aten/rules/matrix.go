package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The helpers here treat the last two dimensions as a matrix, and the others as a batch.

// matrixArg returns an operand of linear algebra. Its matmuls keep full precision, as LAPACK's do.
func matrixArg(c *aten.Call, name string) hlo.Value {
	a := c.OpMath(name)
	c.Require(a.Rank() >= 2 && a.DType() == c.NarrowDType, "%s must hold matrices of single or double precision", name)
	return a
}

// squareMatrixArg is matrixArg for ops that need as many rows as columns.
func squareMatrixArg(c *aten.Call, name string) hlo.Value {
	a := matrixArg(c, name)
	c.Require(rowsOf(a) == columnsOf(a), "%s must be square", name)
	return a
}

// columnMajor returns x, and lays that result out as LAPACK does.
func columnMajor(c *aten.Call, result int, x hlo.Value) hlo.Value {
	if x.Rank() >= 2 {
		c.Order(result, transposedOrder(x.Rank()))
	}
	return x
}

func transposedOrder(rank int) []int { return append(hlo.Range(0, rank-2), rank-1, rank-2) }

func rowDim(a hlo.Value) int    { return a.Rank() - 2 }
func columnDim(a hlo.Value) int { return a.Rank() - 1 }
func rowsOf(a hlo.Value) int    { return a.Dim(rowDim(a)) }
func columnsOf(a hlo.Value) int { return a.Dim(columnDim(a)) }

// batchOf returns the batch dimensions of a, followed by more.
func batchOf(a hlo.Value, more ...int) []int { return slices.Concat(a.Dims()[:rowDim(a)], more) }

func rowIndex(a hlo.Value) hlo.Value    { return a.Iota(rowDim(a)) }
func columnIndex(a hlo.Value) hlo.Value { return a.Iota(columnDim(a)) }

// asRow and asColumn turn a batch of vectors into matrices, and perMatrix does so for scalars.
func asRow(v hlo.Value) hlo.Value     { return v.Unsqueeze(v.Rank() - 1) }
func asColumn(v hlo.Value) hlo.Value  { return v.Unsqueeze(v.Rank()) }
func perMatrix(x hlo.Value) hlo.Value { return asColumn(asColumn(x)) }

func transposed(a hlo.Value) hlo.Value { return a.Transpose(transposedOrder(a.Rank())...) }
func adjoint(a hlo.Value) hlo.Value    { return transposed(a).Conj() }

// corner returns the leading rows and columns.
func corner(a hlo.Value, rows, columns int) hlo.Value {
	return a.Narrow(rowDim(a), 0, rows).Narrow(columnDim(a), 0, columns)
}

func onDiagonal(a hlo.Value) hlo.Value    { return rowIndex(a).Eq(columnIndex(a)) }
func lowerTriangle(a hlo.Value) hlo.Value { return rowIndex(a).Ge(columnIndex(a)).Select(a, 0) }
func upperTriangle(a hlo.Value) hlo.Value { return rowIndex(a).Le(columnIndex(a)).Select(a, 0) }
func unitLower(a hlo.Value) hlo.Value     { return onDiagonal(a).Select(1, lowerTriangle(a)) }

// identityFor returns identity matrices with the batch and dtype of a.
func identityFor(a hlo.Value, rows, columns int) hlo.Value {
	return onDiagonal(a.Builder().Zeros(hlo.Bool, batchOf(a, rows, columns)...)).Convert(a.DType())
}

func mainDiagonal(a hlo.Value) hlo.Value {
	size := min(rowsOf(a), columnsOf(a))
	a = corner(a, size, size)
	return onDiagonal(a).Select(a, 0).Sum(columnDim(a))
}

// hermitianOf mirrors the lower triangle into the upper.
func hermitianOf(a hlo.Value) hlo.Value {
	return onDiagonal(a).Select(a.Real().Convert(a.DType()), rowIndex(a).Gt(columnIndex(a)).Select(a, adjoint(a)))
}

// broadcastBatches gives two arrays of matrices their common batch.
func broadcastBatches(a, b hlo.Value) (hlo.Value, hlo.Value) {
	batch := hlo.BroadcastDims(batchOf(a), batchOf(b))
	spread := func(x hlo.Value) hlo.Value { return x.BroadcastTo(slices.Concat(batch, x.Dims()[rowDim(x):])) }
	return spread(a), spread(b)
}

// rowsAt makes row order[..., i] of each matrix its row i.
func rowsAt(a, order hlo.Value) hlo.Value {
	var indices []hlo.Value
	for d := range rowDim(a) {
		indices = append(indices, order.Iota(d))
	}
	return a.Gather(hlo.Range(0, columnDim(a)), append(indices, order)...)
}

// unitPhase is x/|x|, and one for zero.
func unitPhase(x hlo.Value) hlo.Value {
	return x.Eq(0).Select(1, x.Div(x.Abs().Convert(x.DType())))
}

// equilibrated divides each matrix by a power of two, so that sums of its squares stay in range.
func equilibrated(a hlo.Value) (scaled, scale hlo.Value) {
	largest := a.Abs().Amax(rowDim(a), columnDim(a))
	bits := hlo.Unsigned(largest.DType().Size())
	exponentMask := largest.Const(math.Inf(1)).Bitcast(bits)
	scale = largest.Bitcast(bits).And(exponentMask).Bitcast(largest.DType())
	scale = perMatrix(scale.Gt(0).And(scale.IsFinite()).Select(scale, 1))
	return a.Div(scale.Convert(a.DType())), scale
}

// factorised adds a composite of linear algebra, which a target may give to a library. A body computes with no size but
// by Size, so that one padded program serves matrices of many orders.
func factorised(name string, attributes hlo.Attributes, body func(operands []hlo.Value) []hlo.Value, operands ...hlo.Value) []hlo.Value {
	if slices.ContainsFunc(operands, hlo.Value.IsEmpty) {
		return body(operands)
	}
	return hlo.Composite(name, attributes, operands, body)
}

// sizeOf returns that of a dimension as an Int32 scalar.
func sizeOf(x hlo.Value, dim int) hlo.Value { return x.Size(dim).Convert(hlo.Int32) }

// countedLoop applies step to the state count times.
func countedLoop(count hlo.Value, state []hlo.Value, step func(index hlo.Value, state []hlo.Value) []hlo.Value) []hlo.Value {
	if state[0].IsEmpty() {
		return state
	}
	return hlo.For(count.Const(0), count, state, step)
}

// zeroPivot is LAPACK's info for a triangular factor: the place, from one, of the first zero on
// its diagonal, or zero if there is none.
func zeroPivot(a hlo.Value) hlo.Value {
	diagonal := mainDiagonal(a)
	last := diagonal.Rank() - 1
	first := diagonal.Eq(0).Select(diagonal.Iota(last).Add(1), math.MaxInt32).Amin(last)
	return first.Eq(math.MaxInt32).Select(0, first)
}

// ruleWithInfo registers an op whose last result is LAPACK's info. With check_errors, info is read
// first, and a failure is left to the CPU kernel, which raises LinAlgError with the details.
func ruleWithInfo(name string, build func(c *aten.Call) []hlo.Value) {
	aten.RegisterN(name, func(c *aten.Call) []hlo.Value {
		rejectIfSingular(c)
		return build(c)
	}).Measuring(func(c *aten.Call) hlo.Value {
		if !c.Bool("check_errors") {
			return hlo.Value{}
		}
		results := build(c)
		return anyFailure(results[len(results)-1])
	})
}

func anyFailure(info hlo.Value) hlo.Value { return anywhere(info.Ne(0)) }

// rejectIfSingular follows a measuring step that returns anyFailure.
func rejectIfSingular(c *aten.Call) {
	if slices.Contains(c.Measured(), 1) {
		aten.Reject("the matrix cannot be factored")
	}
}
