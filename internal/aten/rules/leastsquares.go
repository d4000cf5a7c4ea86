package rules

import (
	"cmp"
	"slices"
	"strings"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

func init() {
	aten.RegisterN("linalg_lstsq", func(c *aten.Call) []hlo.Value {
		p := leastSquaresOf(c)
		a, b, rows, columns := p.a, p.b, rowsOf(p.a), columnsOf(p.a)
		nothing := c.Zeros(a.DType().Real(), 0)
		x, residuals, rank, values := hlo.Value{}, nothing, c.Zeros(hlo.Int64, 0), nothing
		if p.driver == "gels" {
			rejectIfSingular(c)
			x = fullRankSolution(broadcastBatches(a, b))
		} else {
			x, rank, values = p.shortestSolution(c)
		}
		if p.driver == "gelsy" {
			values = nothing
		}
		if rows > columns && p.driver != "gelsy" && !slices.Contains(c.Measured(), 1) {
			residuals = squaredMagnitude(broadcastMatMul(a, x).Sub(b)).Sum(rowDim(x))
		}

		// LAPACK writes the solution over b, in columns that have room for either.
		room := batchOf(x, max(rows, columns), columnsOf(x))
		c.LayOut(0, func(sizes []int) []int { return tensor.DenseStrides(room, transposedOrder(len(room)))[:len(sizes)] })
		if p.vectors {
			x = x.Squeeze(columnDim(x))
		}
		return []hlo.Value{x, residuals, rank, values}
	}).Measuring(rankDeficiency)
}

// leastSquares is the problem of making a x as near to b as can be.
type leastSquares struct {
	a, b    hlo.Value
	driver  string
	vectors bool
}

func leastSquaresOf(c *aten.Call) leastSquares {
	p := leastSquares{a: matrixArg(c, "self"), b: c.OpMath("b"), driver: cmp.Or(strings.ToLower(c.String("driver")), "gelsy")}
	c.Require(slices.Contains([]string{"gels", "gelsy", "gelsd", "gelss"}, p.driver), "there is no driver %q", p.driver)
	c.Require(p.b.Rank() == p.a.Rank() || p.b.Rank() == p.a.Rank()-1, "b must have the rank of self, or one less")
	p.vectors = holdsVectors(p.a, p.b)
	if p.vectors {
		p.b = asColumn(p.b)
	}
	c.Require(rowsOf(p.a) == rowsOf(p.b), "self and b must have equally many rows")
	return p
}

// rankDeficiency is measured where it matters: gels then raises, and gelsd and gelss give no residuals.
func rankDeficiency(c *aten.Call) hlo.Value {
	switch p := leastSquaresOf(c); {
	case p.driver == "gels" && rowsOf(p.a) < columnsOf(p.a):
		return anyFailure(zeroPivot(factorQR(adjoint(p.a)).packed))
	case p.driver == "gels":
		return anyFailure(zeroPivot(factorQR(p.a).packed))
	case p.driver != "gelsy" && rowsOf(p.a) > columnsOf(p.a):
		_, rank, _ := p.shortestSolution(c)
		return anyFailure(rank.Sub(p.a.Size(columnDim(p.a))))
	}
	return hlo.Value{}
}

func fullRankSolution(a, b hlo.Value) hlo.Value {
	rows, columns := rowsOf(a), columnsOf(a)
	if rows < columns {
		f := factorQR(adjoint(a))
		return f.basis(rows).MatMul(adjoint(corner(f.packed, rows, rows)).SolveTriangular(b, hlo.Triangle{Lower: true}))
	}
	f := factorQR(a)
	return corner(f.packed, columns, columns).SolveTriangular(corner(f.apply(b, true), columns, columnsOf(b)), hlo.Triangle{})
}

// shortestSolution treats as zero the singular values that are at most rcond times the largest.
func (p leastSquares) shortestSolution(c *aten.Call) (x, rank, values hlo.Value) {
	u, values, v := singularTriples(c, p.a)
	last, epsilon := rowDim(p.a), machineEpsilon(p.a.DType())
	cutoff := p.a.Size(last).Max(p.a.Size(last + 1)).Convert(values.DType()).Mul(epsilon)
	if c.Has("rcond") {
		cutoff = c.Scalar("rcond", values.DType())
		cutoff = cutoff.Lt(0).Select(epsilon/2, cutoff)
	}
	kept := values.Gt(asColumn(values.Amax(last)).Mul(cutoff))
	weights := asColumn(kept.Select(reciprocal(values), 0)).Convert(u.DType())
	return broadcastMatMul(v, broadcastMatMul(adjoint(u), p.b).Mul(weights)), kept.Convert(hlo.Int64).Sum(last), values
}

func broadcastMatMul(a, b hlo.Value) hlo.Value {
	a, b = broadcastBatches(a, b)
	return a.MatMul(b)
}
