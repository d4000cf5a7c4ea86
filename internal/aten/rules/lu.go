package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	ruleWithInfo("linalg_lu_factor_ex", func(c *aten.Call) []hlo.Value {
		f := pivotedLU(c)
		return []hlo.Value{columnMajor(c, 0, f.packed), f.pivots(), zeroPivot(f.packed)}
	})
	aten.RegisterN("linalg_lu", func(c *aten.Call) []hlo.Value {
		f := pivotedLU(c)
		return []hlo.Value{permutationMatrix(f.order, f.packed.DType()), f.lower(), f.upper()}
	})
	aten.RegisterN("lu_unpack", func(c *aten.Call) []hlo.Value {
		f := luFactors{packed: c.Tensor("LU_data")}
		nothing := c.Zeros(f.packed.DType(), 0)
		results := []hlo.Value{nothing, nothing, nothing}
		c.Require(f.packed.Rank() >= 2, "LU_data must hold matrices")
		if c.Bool("unpack_pivots") {
			results[0] = permutationMatrix(givenOrder(c, f.packed, "LU_pivots"), f.packed.DType())
		}
		if c.Bool("unpack_data") {
			results[1], results[2] = f.lower(), f.upper()
		}
		return results
	})

	aten.Register("linalg_lu_solve", func(c *aten.Call) hlo.Value {
		packed := squareMatrixArg(c, "LU")
		f := luFactors{packed: packed, order: givenOrder(c, packed, "pivots")}
		return solvedFromSide(c, f, matrixArg(c, "B"), c.Bool("adjoint"), false)
	})
	ruleWithInfo("_linalg_solve_ex", func(c *aten.Call) []hlo.Value {
		a, b := squareMatrixArg(c, "A"), c.OpMath("B")
		vectors := holdsVectors(a, b)
		if vectors {
			c.Require(c.Bool("left"), "vectors cannot be solved from the right")
			b = asColumn(b)
		}
		f := factorLU(a)
		return []hlo.Value{solvedFromSide(c, f, b, false, vectors), columnMajor(c, 1, f.packed), f.pivots(), zeroPivot(f.packed)}
	})
	ruleWithInfo("linalg_inv_ex", func(c *aten.Call) []hlo.Value {
		a := squareMatrixArg(c, "A")
		f := factorLU(a)
		return []hlo.Value{columnMajor(c, 0, f.solve(identityFor(a, rowsOf(a), rowsOf(a)), false)), zeroPivot(f.packed)}
	})

	aten.RegisterN("_linalg_det", func(c *aten.Call) []hlo.Value {
		f := determinantLU(c)
		return []hlo.Value{f.signedProduct(mainDiagonal(f.packed)), columnMajor(c, 1, f.packed), f.pivots()}
	})
	aten.RegisterN("_linalg_slogdet", func(c *aten.Call) []hlo.Value {
		f := determinantLU(c)
		diagonal := mainDiagonal(f.packed)
		return []hlo.Value{f.signedProduct(sign(diagonal)), diagonal.Abs().Log().Sum(rowDim(f.packed)), columnMajor(c, 2, f.packed), f.pivots()}
	})
}

// luFactors is a matrix as P L U, with L and U packed together.
type luFactors struct {
	packed hlo.Value
	// Step i exchanged row i with row swaps[i], which left row order[i] of the matrix in place i.
	swaps, order hlo.Value
}

func (f luFactors) steps() int        { return min(rowsOf(f.packed), columnsOf(f.packed)) }
func (f luFactors) pivots() hlo.Value { return f.swaps.Add(1) }
func (f luFactors) lower() hlo.Value  { return unitLower(corner(f.packed, rowsOf(f.packed), f.steps())) }
func (f luFactors) upper() hlo.Value {
	return upperTriangle(corner(f.packed, f.steps(), columnsOf(f.packed)))
}

// signedProduct multiplies the terms of each matrix and the sign of its permutation.
func (f luFactors) signedProduct(terms hlo.Value) hlo.Value {
	last := rowDim(f.packed)
	return f.swaps.Eq(f.swaps.Iota(last)).Select(terms, terms.Neg()).Prod(last)
}

// solve returns x such that A x = b, or such that adjoint(A) x = b.
func (f luFactors) solve(b hlo.Value, useAdjoint bool) hlo.Value {
	a, b := broadcastBatches(f.packed, b)
	order := f.order.BroadcastTo(batchOf(a, rowsOf(b)))
	if !useAdjoint {
		return a.SolveTriangular(a.SolveTriangular(rowsAt(b, order), hlo.Triangle{Lower: true, Unit: true}), hlo.Triangle{})
	}
	a = adjoint(a)
	_, undone := sorted(order, rowDim(a), false)
	return rowsAt(a.SolveTriangular(a.SolveTriangular(b, hlo.Triangle{Lower: true}), hlo.Triangle{Unit: true}), undone.Convert(hlo.Int32))
}

// solvedFromSide solves from the side that the left argument names, and lays out the first result.
func solvedFromSide(c *aten.Call, f luFactors, b hlo.Value, useAdjoint, vectors bool) hlo.Value {
	if !c.Bool("left") {
		c.Require(columnsOf(b) == rowsOf(f.packed), "the matrices do not fit")
		return adjoint(f.solve(adjoint(b), !useAdjoint))
	}
	c.Require(rowsOf(b) == rowsOf(f.packed), "the matrices do not fit")
	x := f.solve(b, useAdjoint)
	if vectors {
		x = x.Squeeze(columnDim(x))
	}
	return columnMajor(c, 0, x)
}

// holdsVectors is NumPy's test of whether the right-hand side b is a batch of vectors.
func holdsVectors(a, b hlo.Value) bool {
	return b.Rank() == 1 || slices.Equal(b.Dims(), batchOf(a, rowsOf(a)))
}

func pivotedLU(c *aten.Call) luFactors {
	c.Require(c.Bool("pivot"), "LU without pivoting is for CUDA alone")
	return factorLU(matrixArg(c, "A"))
}

// determinantLU factors the transpose of a contiguous real matrix, as PyTorch's derivatives expect.
func determinantLU(c *aten.Call) luFactors {
	a := squareMatrixArg(c, "A")
	if c.View("A").IsContiguous() && !a.DType().IsComplex() {
		a = transposed(a)
	}
	return factorLU(a)
}

func permutationMatrix(order hlo.Value, dtype hlo.DType) hlo.Value {
	return asColumn(order.Iota(order.Rank() - 1)).Eq(asRow(order)).Convert(dtype)
}

// givenOrder returns the order of rows that an argument with LAPACK's pivots describes.
func givenOrder(c *aten.Call, packed hlo.Value, name string) hlo.Value {
	pivots, rows, last := c.Tensor(name), rowsOf(packed), rowDim(packed)
	c.Require(pivots.DType() == hlo.Int32 && slices.Equal(pivots.Dims(), batchOf(packed, min(rows, columnsOf(packed)))),
		"%s does not fit the factors", name)
	c.Fail(pivots.Lt(1).Or(pivots.Gt(sizeOf(packed, last))), fault.Runtime, "pivots must be between 1 and the number of rows")
	order := c.Iota(hlo.Int32, batchOf(packed, rows), last)
	if pivots.IsEmpty() {
		return order
	}
	return countedLoop(sizeOf(pivots, last), []hlo.Value{order, pivots.Sub(1)},
		func(step hlo.Value, s []hlo.Value) []hlo.Value {
			return []hlo.Value{exchangeRows(asColumn(s[0]), step, s[1].DynamicNarrow(last, step, 1)).Squeeze(last + 1), s[1]}
		})[0]
}

// exchangeRows swaps the row at step with the row at other[..., 0], which differs between matrices.
func exchangeRows(a, step, other hlo.Value) hlo.Value {
	row := rowIndex(a)
	return row.Eq(step).Select(rowsAt(a, other), row.Eq(asColumn(other)).Select(a.DynamicNarrow(rowDim(a), step, 1), a))
}

// luPanel is how many columns are eliminated one by one. Matmuls do the rest of the work.
const luPanel = 128

func factorLU(a hlo.Value) luFactors {
	results := factorised(hlo.LUName, nil, func(v []hlo.Value) []hlo.Value {
		f := eliminateInPanels(v[0])
		return []hlo.Value{f.packed, f.swaps, f.order}
	}, a)
	return luFactors{results[0], results[1], results[2]}
}

// eliminateInPanels is Gaussian elimination with partial pivoting, which XLA's CPU plugin lacks.
func eliminateInPanels(a hlo.Value) luFactors {
	down, across := rowDim(a), columnDim(a)
	if min(rowsOf(a), columnsOf(a)) <= luPanel {
		return eliminate(a)
	}
	left, right := splitAt(a, across, luPanel)
	panel := eliminate(left)
	topLeft, bottomLeft := splitAt(panel.packed, down, luPanel)
	topRight, bottomRight := splitAt(rowsAt(right, panel.order), down, luPanel)
	topRight = topLeft.SolveTriangular(topRight, hlo.Triangle{Lower: true, Unit: true})
	rest := eliminateInPanels(bottomRight.Sub(bottomLeft.MatMul(topRight)))
	settled, unsettled := splitAt(panel.order, down, luPanel)
	return luFactors{
		packed: hlo.Concat(down, hlo.Concat(across, topLeft, topRight), hlo.Concat(across, rowsAt(bottomLeft, rest.order), rest.packed)),
		swaps:  hlo.Concat(down, panel.swaps, rest.swaps.Add(luPanel)),
		order:  hlo.Concat(down, settled, rowsAt(asColumn(unsettled), rest.order).Squeeze(across)),
	}
}

func eliminate(a hlo.Value) luFactors {
	b, down, across, steps := a.Builder(), rowDim(a), columnDim(a), min(rowsOf(a), columnsOf(a))
	start := []hlo.Value{a, b.Zeros(hlo.Int32, batchOf(a, steps)...), b.Iota(hlo.Int32, batchOf(a, rowsOf(a), 1), down)}
	end := countedLoop(sizeOf(start[1], down), start, func(step hlo.Value, s []hlo.Value) []hlo.Value {
		column := s[0].DynamicNarrow(across, step, 1)
		row := rowIndex(column)
		// LAPACK measures a complex number by the sum of its parts.
		weight := row.Ge(step).Select(column.Real().Abs().Add(column.Imag().Abs()), -1)
		chosen := weight.Eq(asRow(weight.Amax(down))).Or(weight.IsNaN()).Select(row, math.MaxInt32).Amin(down)

		swapped := exchangeRows(s[0], step, chosen)
		pivotRow := swapped.DynamicNarrow(down, step, 1)
		pivot := pivotRow.DynamicNarrow(across, step, 1)
		multipliers := swapped.DynamicNarrow(across, step, 1).Div(pivot.Eq(0).Select(1, pivot))
		reduced := columnIndex(swapped).Eq(step).Select(multipliers, swapped.Sub(multipliers.Mul(pivotRow)))
		changes := row.Gt(step).And(columnIndex(swapped).Ge(step))
		return []hlo.Value{changes.Select(reduced, swapped), s[1].UpdateAlong(down, chosen, step), exchangeRows(s[2], step, chosen)}
	})
	return luFactors{end[0], end[1], end[2].Squeeze(across)}
}
