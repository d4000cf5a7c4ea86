package collective

import (
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/hlo"
)

// Reduction is a ReduceOp, with PyTorch's values.
type Reduction int

const (
	Sum     Reduction = abi.Sum
	Average Reduction = abi.Average
	Product Reduction = abi.Product
	Min     Reduction = abi.Min
	Max     Reduction = abi.Max
	And     Reduction = abi.And
	Or      Reduction = abi.Or
	Xor     Reduction = abi.Xor
)

func (r Reduction) String() string {
	return [...]string{"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"}[r]
}

func (r Reduction) combine(x hlo.Value, y hlo.Operand) hlo.Value {
	if x.DType() == hlo.Bool && r < And {
		r = [...]Reduction{Sum: Or, Product: And, Min: And, Max: Or}[r]
	}
	return [...]func(hlo.Value, hlo.Operand) hlo.Value{
		Sum: hlo.Value.Add, Average: hlo.Value.Add, Product: hlo.Value.Mul, Min: hlo.Value.Min, Max: hlo.Value.Max,
		And: hlo.Value.And, Or: hlo.Value.Or, Xor: hlo.Value.Xor,
	}[r](x, y)
}

func (r Reduction) combiner() hlo.Combiner { return hlo.Binary(r.combine) }

func (r Reduction) accepts(dtype hlo.DType) bool {
	switch {
	case r >= And:
		return !dtype.IsInexact()
	case r == Min || r == Max:
		return !dtype.IsComplex() && !dtype.IsFloat8()
	}
	return !dtype.IsFloat8() && (r != Average || dtype != hlo.Bool)
}

// isNative reports whether every transport can reduce on the way. If not, each rank gets all the
// terms and combines them itself. Gloo's minimum and maximum lose NaN.
func (r Reduction) isNative(dtype hlo.DType) bool {
	if dtype == hlo.Int32 {
		return r < And && r != Product
	}
	return r <= Average && slices.Contains([]hlo.DType{hlo.Float16, hlo.BFloat16, hlo.Float32}, dtype)
}

// overRows combines the rows of x, as a tree.
func (r Reduction) overRows(x hlo.Value) hlo.Value {
	count := x.Dim(0)
	if count == 1 {
		return x.Squeeze(0)
	}
	half := count / 2
	paired := r.combine(x.Narrow(0, 0, half), x.Narrow(0, half, half))
	if count%2 == 1 {
		paired = hlo.Concat(0, paired, x.Narrow(0, count-1, 1))
	}
	return r.overRows(paired)
}
