package cpu

import (
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
)

// paged reads the pages where they lie, where the body would gather each query's keys.
func (k libraryKernels) paged(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	query, p := operands[0], in.Paged(operands)
	if query.DType() != hlo.Float32 || query.IsEmpty() || in.HasPaddedHeads(operands) || slices.ContainsFunc(p.Pools, func(pool hlo.Value) bool {
		return pool.DType() == hlo.Float16 || !pool.Type().Equal(p.Pools[0].Type()) || pool.Dim(3) != query.Dim(2)
	}) {
		return nil
	}
	// A sequence that is padding then has no queries.
	p.Offsets = in.ZeroPadded(operands)[3]
	return onednn.Paged(query, p, k.threads, minProductsPerThread)[:len(in.Results())]
}

// overwriteRows keeps a scatter into narrow floats in place. XLA would pass over the whole array to see it as integers,
// which for a cache of keys takes far longer than the step that writes a few rows of it.
func overwriteRows(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if !in.Overwrites() {
		return nil
	}
	x, places, dims := operands[0], operands[1], in.Dimensions()
	isNarrow := x.DType().IsFloat() && x.DType().Size() < 4
	if !isNarrow || len(dims) == x.Rank() || !slices.Equal(dims, hlo.Range(0, len(dims))) || operands[2].IsEmpty() || hlo.Product(x.Dims()[:len(dims)]) > math.MaxInt32 {
		return nil
	}
	last := places.Rank() - 1
	rows := places.At(last, 0).Full(0)
	for d := range dims {
		rows = rows.Mul(x.Dim(d)).Add(places.At(last, d))
		rows = places.At(last, d).Lt(0).Or(places.At(last, d).Ge(x.Dim(d))).Select(-1, rows).Max(-1)
	}
	return []hlo.Value{onednn.Overwritten(x, rows.Convert(hlo.Int32), operands[2])}
}
