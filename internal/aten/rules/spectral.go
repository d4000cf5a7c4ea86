package rules

import (
	"math"
	"strings"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.RegisterN("_linalg_eigh", func(c *aten.Call) []hlo.Value {
		a, triangle := squareMatrixArg(c, "A"), strings.ToUpper(c.String("UPLO"))
		c.Require(triangle == "L" || triangle == "U", "UPLO must be L or U")
		if triangle == "U" {
			a = adjoint(a)
		}
		if !c.Bool("compute_v") {
			return append(eigh(c, a, 1), c.Zeros(a.DType(), 0))
		}
		results := eigh(c, a, 2)
		return []hlo.Value{results[0], columnMajor(c, 1, results[1])}
	})
	aten.Register("linalg_matrix_sqrth", func(c *aten.Call) hlo.Value {
		results := eigh(c, squareMatrixArg(c, "self"), 2)
		return withSpectrum(results[1], results[0].Max(0).Sqrt())
	})

	aten.RegisterN("_linalg_svd", func(c *aten.Call) []hlo.Value {
		c.Require(!c.Has("driver"), "drivers are for CUDA alone")
		a := matrixArg(c, "A")
		if !c.Bool("compute_uv") {
			return []hlo.Value{c.Zeros(a.DType(), 0), svd(c, a, false, 1)[0], c.Zeros(a.DType(), 0)}
		}
		results := svd(c, a, c.Bool("full_matrices"), 3)
		return []hlo.Value{columnMajor(c, 0, results[1]), results[0], columnMajor(c, 2, results[2])}
	})
	aten.RegisterN("linalg_polar", func(c *aten.Call) []hlo.Value {
		a := matrixArg(c, "A")
		c.Require(rowsOf(a) >= columnsOf(a), "A must not be wide")
		u, values, v := singularTriples(c, a)
		return []hlo.Value{u.MatMul(adjoint(v)), withSpectrum(v, values)}
	})

	aten.Register("linalg_matrix_exp", func(c *aten.Call) hlo.Value {
		a := c.OpMath("self")
		c.Require(rowsOf(a) == columnsOf(a), "self must be square")
		if rowsOf(a) == 1 || a.IsEmpty() {
			return a.Exp()
		}
		return matrixExponential(a)
	})
}

// jacobiSweeps bounds iterations that converge quadratically, and so seldom take more than fifteen.
const jacobiSweeps = 50

func failUnlessFinite(c *aten.Call, a hlo.Value) {
	c.Fail(a.Real().IsFinite().And(a.Imag().IsFinite()).Not(), fault.LinAlg,
		"The algorithm failed to converge because the input matrix contained non-finite values.")
}

// eigh returns so many of the composite's results, for the Hermitian matrix in the lower triangle of a.
func eigh(c *aten.Call, a hlo.Value, count int) []hlo.Value {
	// LAPACK solves the smallest problems in closed form, which cannot fail.
	a = hermitianOf(a)
	if rowsOf(a) > 2 {
		failUnlessFinite(c, a)
	}
	return factorised(hlo.EighName, nil, func(v []hlo.Value) []hlo.Value {
		values, vectors := eigenpairs(v[0])
		return []hlo.Value{values, vectors}[:count]
	}, a)
}

// svd returns so many of the composite's results.
func svd(c *aten.Call, a hlo.Value, full bool, count int) []hlo.Value {
	failUnlessFinite(c, a)
	return factorised(hlo.SVDName, hlo.Attributes{hlo.BoolAttribute("full", full)}, func(operands []hlo.Value) []hlo.Value {
		u, values, v := rotatedTriples(operands[0], full)
		return []hlo.Value{values, u, adjoint(v)}[:count]
	}, a)
}

// singularTriples returns a as u diag(values) adjoint(v).
func singularTriples(c *aten.Call, a hlo.Value) (u, values, v hlo.Value) {
	results := svd(c, a, false, 3)
	return results[1], results[0], adjoint(results[2])
}

// eigenpairs diagonalises a Hermitian matrix. Shifted until none of its eigenvalues is negative, it has its eigenvectors
// for singular vectors. XLA's own Eigh gets only about half the digits in double precision, whatever its tolerance.
func eigenpairs(a hlo.Value) (values, vectors hlo.Value) {
	scaled, scale := equilibrated(a)
	size, down, across := rowsOf(a), rowDim(a), columnDim(a)
	radius := scaled.Abs().Sum(across).Amax(down).Min(squaredMagnitude(scaled).Sum(down, across).Sqrt())
	identity := identityFor(a, size, size)
	shifted := scaled.Add(identity.Mul(perMatrix(radius).Convert(a.DType())))
	rows := orthogonalised(transposed(hlo.Concat(down, shifted, identity)), size).Narrow(across, size, size)
	// Rayleigh quotients do not suffer the rounding of the shift.
	quotients := rows.Conj().MatMul(scaled).Mul(rows).Sum(across).Real().Div(squaredMagnitude(rows).Sum(across))
	values, order := sorted(quotients, down, false)
	return values.Mul(scale.Squeeze(across)), transposed(rowsAt(rows, order.Convert(hlo.Int32)))
}

// withSpectrum returns the Hermitian matrix that has the given eigenvectors and eigenvalues.
func withSpectrum(vectors, values hlo.Value) hlo.Value {
	return hermitianOf(vectors.Mul(asRow(values).Convert(vectors.DType())).MatMul(adjoint(vectors)))
}

// rotatedTriples rotates pairs of columns until all are
// orthogonal (one-sided Jacobi), which never squares the condition number.
func rotatedTriples(a hlo.Value, full bool) (u, values, v hlo.Value) {
	rows, columns, down, across := rowsOf(a), columnsOf(a), rowDim(a), columnDim(a)
	if rows < columns {
		v, values, u = rotatedTriples(adjoint(a), full)
		return u, values, v
	}
	scaled, scale := equilibrated(a)
	// The identity rides along, and becomes v.
	vectors := orthogonalised(transposed(hlo.Concat(down, scaled, identityFor(a, columns, columns))), rows)
	values, order := sorted(squaredMagnitude(vectors.Narrow(across, 0, rows)).Sum(across).Sqrt(), down, true)
	rotated, v := splitAt(transposed(rowsAt(vectors, order.Convert(hlo.Int32))), down, rows)

	// QR normalises the columns, and finds directions for those that are zero or missing.
	f, width := factorQR(rotated), columns
	if full {
		width = rows
	}
	v = v.Mul(asRow(unitPhase(mainDiagonal(f.packed)).Conj()))
	return f.basis(width), values.Mul(scale.Squeeze(across)), v
}

// orthogonalised rotates pairs of rows until their first length entries are orthogonal. The rows meet
// as in a round-robin tournament, so each round is parallel, and each sweep restores their order.
func orthogonalised(x hlo.Value, length int) hlo.Value {
	count, down := rowsOf(x), rowDim(x)
	if count < 2 || x.IsEmpty() {
		return x
	}
	b, pairs := x.Builder(), (count+1)/2
	top, bottom := splitAt(hlo.Concat(down, x, x.Narrow(down, 0, 1).Full(0)).Narrow(down, 0, 2*pairs), down, pairs)
	const unsettled, sweeps = 2, 3
	end := hlo.While([]hlo.Value{top, bottom, b.Int(hlo.Bool, 1), b.Int(hlo.Int32, 0)},
		func(s []hlo.Value) hlo.Value { return s[unsettled].And(s[sweeps].Lt(jacobiSweeps)) },
		func(s []hlo.Value) []hlo.Value {
			swept := countedLoop(sizeOf(s[0], down).Mul(2).Sub(1), []hlo.Value{s[0], s[1], s[unsettled].Const(0)}, func(_ hlo.Value, s []hlo.Value) []hlo.Value {
				top, bottom, moved := jacobiRotation(s[0], s[1], length)
				top, bottom = nextRound(top, bottom)
				return []hlo.Value{top, bottom, s[unsettled].Or(moved)}
			})
			return append(swept, s[sweeps].Add(1))
		})
	return hlo.Concat(down, end[0], end[1]).Narrow(down, 0, count)
}

// nextRound keeps the first row of top in place, and moves the others one seat around the table.
func nextRound(top, bottom hlo.Value) (hlo.Value, hlo.Value) {
	pairs, down := rowsOf(top), rowDim(top)
	if pairs == 1 {
		return top, bottom
	}
	rising, staying := splitAt(bottom, down, 1)
	return hlo.Concat(down, top.Narrow(down, 0, 1), rising, top.Narrow(down, 1, pairs-2)),
		hlo.Concat(down, staying, top.Narrow(down, pairs-1, 1))
}

// jacobiRotation makes each row of x orthogonal to that of y, and reports if any was far from it.
func jacobiRotation(x, y hlo.Value, length int) (_, _, moved hlo.Value) {
	across, dtype, epsilon := columnDim(x), x.DType(), machineEpsilon(x.DType())
	inner := func(p, q hlo.Value) hlo.Value {
		return asColumn(p.Narrow(across, 0, length).Conj().Mul(q.Narrow(across, 0, length)).Sum(across))
	}
	xx, yy, xy := inner(x, x).Real(), inner(y, y).Real(), inner(x, y)
	// A row that is far below the rounding error of the matrix might shrink for ever.
	rotates := xx.Min(yy).Gt(math.Pow(epsilon, 4)).And(xy.Ne(0))
	tolerance := x.Narrow(across, 0, length).Size(across).Convert(xx.DType()).Sqrt().Mul(2 * epsilon)
	far := rotates.And(xy.Abs().Gt(xx.Sqrt().Mul(yy.Sqrt()).Mul(tolerance)))

	cotangent := yy.Sub(xx).Div(xy.Abs().Mul(2))
	tangent := rotates.Select(reciprocal(cotangent.Abs().Add(cotangent.Square().Add(1).Sqrt())), 0)
	tangent = cotangent.Lt(0).Select(tangent.Neg(), tangent)
	secant := tangent.Square().Add(1).Sqrt()
	// Rounding a cosine near one would lengthen the rows at every step, so 1 - cosine is used.
	versine := tangent.Square().Div(secant.Mul(secant.Add(1))).Convert(dtype)
	sine := tangent.Div(secant).Convert(dtype).Mul(unitPhase(xy))
	return x.Sub(x.Mul(versine).Add(y.Mul(sine.Conj()))), y.Sub(y.Mul(versine).Sub(x.Mul(sine))), anywhere(far)
}

// matrixExponential halves a until 19 terms of its Taylor series suffice, and squares their sum back.
func matrixExponential(a hlo.Value) hlo.Value {
	const degree, stride = 18, 4
	reach := 3.0
	if a.DType().Real() == hlo.Float64 {
		reach = 1
	}
	norm := perMatrix(a.Abs().Sum(rowDim(a)).Amax(rowDim(a)))
	halvings := norm.IsFinite().Select(norm.Div(reach).Log().Div(math.Ln2).Ceil().Max(0), 0)
	a = a.Mul(norm.IsFinite().Select(norm.Const(0.5).Pow(halvings), math.NaN()).Convert(a.DType()))

	// Horner's rule in a^stride takes far fewer matmuls than one for each term.
	powers := []hlo.Value{identityFor(a, rowsOf(a), rowsOf(a)), a}
	for len(powers) <= stride {
		powers = append(powers, powers[len(powers)-1].MatMul(a))
	}
	sum := a.Full(0)
	for k := degree; k >= 0; k-- {
		sum = sum.Add(powers[k%stride].Mul(1 / math.Gamma(float64(k+1))))
		if k%stride == 0 && k > 0 {
			sum = sum.MatMul(powers[stride])
		}
	}
	return hlo.While([]hlo.Value{sum, halvings},
		func(s []hlo.Value) hlo.Value { return anywhere(s[1].Gt(0)) },
		func(s []hlo.Value) []hlo.Value {
			return []hlo.Value{s[1].Gt(0).Select(s[0].MatMul(s[0]), s[0]), s[1].Sub(1)}
		})[0]
}
