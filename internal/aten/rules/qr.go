package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.RegisterN("geqrf", func(c *aten.Call) []hlo.Value {
		f := factorQR(matrixArg(c, "self"))
		return []hlo.Value{columnMajor(c, 0, f.packed), f.scales}
	})
	aten.RegisterN("linalg_qr", func(c *aten.Call) []hlo.Value {
		a, mode := matrixArg(c, "A"), c.String("mode")
		c.Require(slices.Contains([]string{"reduced", "complete", "r"}, mode), "there is no mode %q", mode)
		f, inner := factorQR(a), min(rowsOf(a), columnsOf(a))
		if mode == "complete" {
			inner = rowsOf(a)
		}
		r := columnMajor(c, 1, upperTriangle(corner(f.packed, inner, columnsOf(a))))
		if mode == "r" {
			return []hlo.Value{c.Zeros(a.DType(), 0), r}
		}
		return []hlo.Value{columnMajor(c, 0, f.basis(inner)), r}
	})
	aten.Register("linalg_householder_product", func(c *aten.Call) hlo.Value {
		f := givenReflectors(c, "input", "tau")
		c.Require(rowsOf(f.packed) >= columnsOf(f.packed), "input must not be wide")
		return columnMajor(c, 0, f.basis(columnsOf(f.packed)))
	})
	aten.Register("ormqr", func(c *aten.Call) hlo.Value {
		f, x := givenReflectors(c, "self", "input2"), matrixArg(c, "input3")
		c.Require(f.count() == min(rowsOf(f.packed), columnsOf(f.packed)), "there must be one scale for each reflector")
		if c.Bool("left") {
			return columnMajor(c, 0, f.apply(x, c.Bool("transpose")))
		}
		return columnMajor(c, 0, adjoint(f.apply(adjoint(x), !c.Bool("transpose"))))
	})
}

// reflectors is Q as the product of I - scale v adjoint(v), with each v below the diagonal of packed.
type reflectors struct{ packed, scales hlo.Value }

func givenReflectors(c *aten.Call, packed, scales string) reflectors {
	f := reflectors{matrixArg(c, packed), c.OpMath(scales)}
	c.Require(slices.Equal(f.scales.Dims(), batchOf(f.packed, f.count())), "%s does not fit %s", scales, packed)
	return f
}

func factorQR(a hlo.Value) reflectors {
	results := factorised(hlo.QRName, nil, func(v []hlo.Value) []hlo.Value {
		scaled, scale := equilibrated(v[0])
		packed, scales := scaled.QR()
		return []hlo.Value{rowIndex(packed).Le(columnIndex(packed)).Select(packed.Mul(scale.Convert(a.DType())), packed), scales}
	}, a)
	return reflectors{results[0], results[1]}
}

func (f reflectors) count() int { return f.scales.Dim(rowDim(f.packed)) }

// basis returns the leading columns of Q.
func (f reflectors) basis(columns int) hlo.Value {
	return factorised(hlo.BasisName, nil, func(v []hlo.Value) []hlo.Value {
		return []hlo.Value{reflectors{v[0], v[1]}.apply(v[2], false)}
	}, f.packed, f.scales, identityFor(f.packed, rowsOf(f.packed), columns))[0]
}

// apply multiplies x by Q or its adjoint. The amounts of each v that the reflections subtract depend
// on one another through a triangular system. Unlike XLA's own product, this never forms all of Q.
func (f reflectors) apply(x hlo.Value, useAdjoint bool) hlo.Value {
	v, scales := unitLower(corner(f.packed, rowsOf(f.packed), f.count())), asColumn(f.scales)
	if useAdjoint {
		scales = scales.Conj()
	}
	coupling, overlaps := adjoint(v).MatMul(v).Mul(scales), adjoint(v).MatMul(x).Mul(scales)
	return x.Sub(v.MatMul(coupling.SolveTriangular(overlaps, hlo.Triangle{Lower: useAdjoint, Unit: true})))
}
