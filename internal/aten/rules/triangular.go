package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("linalg_solve_triangular", func(c *aten.Call) hlo.Value {
		a, b := broadcastBatches(squareMatrixArg(c, "self"), matrixArg(c, "B"))
		upper, unit := c.Bool("upper"), c.Bool("unitriangular")
		if c.Bool("left") {
			return columnMajor(c, 0, a.SolveTriangular(b, hlo.Triangle{Lower: !upper, Unit: unit}))
		}
		return columnMajor(c, 0, transposed(transposed(a).SolveTriangular(transposed(b), hlo.Triangle{Lower: upper, Unit: unit})))
	})
	aten.RegisterN("triangular_solve", func(c *aten.Call) []hlo.Value {
		a, b := broadcastBatches(squareMatrixArg(c, "A"), matrixArg(c, "self"))
		system, t := a, hlo.Triangle{Lower: !c.Bool("upper"), Unit: c.Bool("unitriangular")}
		if c.Bool("transpose") {
			system, t.Lower = transposed(a), !t.Lower
		}
		return []hlo.Value{columnMajor(c, 0, system.SolveTriangular(b, t)), columnMajor(c, 1, a)}
	})

	ruleWithInfo("linalg_cholesky_ex", func(c *aten.Call) []hlo.Value {
		results := factorised(hlo.CholeskyName, nil, cholesky, lowerForm(c, "self"))
		factor, info := results[0], results[1]
		if c.Bool("upper") {
			factor = adjoint(factor)
		}
		return []hlo.Value{columnMajor(c, 0, factor), info}
	})
	aten.Register("_cholesky_solve_helper", func(c *aten.Call) hlo.Value {
		factor := lowerForm(c, "A")
		return columnMajor(c, 0, adjoint(factor).SolveTriangular(factor.SolveTriangular(matrixArg(c, "self"), hlo.Triangle{Lower: true}), hlo.Triangle{}))
	})
	aten.Register("cholesky_inverse", func(c *aten.Call) hlo.Value {
		rejectIfSingular(c)
		factor := lowerForm(c, "self")
		inverse := factor.SolveTriangular(identityFor(factor, rowsOf(factor), rowsOf(factor)), hlo.Triangle{Lower: true})
		return columnMajor(c, 0, hermitianOf(adjoint(inverse).MatMul(inverse)))
	}).Measuring(func(c *aten.Call) hlo.Value { return anyFailure(zeroPivot(squareMatrixArg(c, "self"))) })
}

// lowerForm returns a matrix with the triangle that the upper argument names moved to the lower.
func lowerForm(c *aten.Call, name string) hlo.Value {
	if c.Bool("upper") {
		return adjoint(squareMatrixArg(c, name))
	}
	return squareMatrixArg(c, name)
}

// cholesky returns the lower factor, and the order of the first leading minor that is not positive
// definite. XLA does not say where it failed, so that order is found by bisection, which ends
// after its first trial if all is well. After a failure, the factor is that of the last good minor.
func cholesky(operands []hlo.Value) []hlo.Value {
	a := operands[0]
	size, zeros := sizeOf(a, rowDim(a)), a.Builder().Zeros(hlo.Int32, batchOf(a)...)
	if a.IsEmpty() {
		return []hlo.Value{a, zeros}
	}
	const matrix, best, good, bad, trial = 0, 1, 2, 3, 4
	state := hlo.While([]hlo.Value{hermitianOf(a), a.Full(0), zeros, zeros.Add(size.Add(1)), zeros.Add(size)},
		func(s []hlo.Value) hlo.Value { return anywhere(s[bad].Sub(s[good]).Gt(1)) },
		func(s []hlo.Value) []hlo.Value {
			a := s[matrix]
			inMinor := rowIndex(a).Max(columnIndex(a)).Lt(perMatrix(s[trial]))
			factor := inMinor.Select(a, identityFor(a, rowsOf(a), rowsOf(a))).Cholesky()
			passed := mainDiagonal(factor).Real().Gt(0).All(rowDim(a))
			low, high := passed.Select(s[trial], s[good]), passed.Select(s[bad], s[trial])
			return []hlo.Value{a, perMatrix(passed).Select(inMinor.Select(factor, 0), s[best]), low, high, low.Add(high).Div(2)}
		})
	return []hlo.Value{lowerTriangle(state[best]), state[bad].Gt(size).Select(0, state[bad])}
}
