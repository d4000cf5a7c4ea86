package onednn

// #include <onednn.h>
import "C"

import (
	"math"

	"torchtpu-go/internal/hlo"
)

// Paged builds the custom call for Paged.Attend with a Float32 query, and returns both of its results. The pools are
// Float32, BFloat16 or of a dtype with one byte. Each thread that it wakes has at least so many products to do.
func Paged(query hlo.Value, p hlo.Paged, threads, productsPerThread int) []hlo.Value {
	b, pool := query.Builder(), p.Pools[0]
	numbers := b.Zeros(hlo.Float32)
	if pool.DType().Size() == 1 {
		numbers = b.Iota(hlo.Uint8, []int{256}, 0).Bitcast(pool.DType()).Convert(hlo.Float32)
	}
	attributes := hlo.Attributes{
		hlo.IntsAttribute("operation", []int{C.ONEDNN_PAGED}), hlo.IntsAttribute("threads", []int{threads, productsPerThread}),
		hlo.IntsAttribute("soft_cap", []int{int(math.Float32bits(float32(p.SoftCap)))}),
		hlo.IntsAttribute("sizes", []int{
			query.Dim(0), query.Dim(1), p.KeyHeads(), query.Dim(2), p.Table.Dim(0), p.Table.Dim(1), pool.Dim(0), pool.Dim(1), p.Before, p.After, pool.DType().Size(),
		}),
	}
	results := []hlo.Type{query.Type(), {DType: hlo.Float32, Dims: query.Dims()[:2]}}
	return b.CustomCall(handlerName, attributes, results, append([]hlo.Value{query, numbers, p.Table, p.Lengths, p.Offsets}, p.Pools...)...)
}

// Overwritten builds the custom call that copies updates into x in place. Each goes to the row that an Int32 names, unless
// that is negative. A row is as long as an update.
func Overwritten(x, rows, updates hlo.Value) hlo.Value {
	count := rows.Type().Elements()
	attributes := hlo.Attributes{
		hlo.IntsAttribute("operation", []int{C.ONEDNN_OVERWRITE}), hlo.IntsAttribute(hlo.InPlaceAttribute, []int{1}),
		hlo.IntsAttribute("sizes", []int{count, updates.Type().Bytes() / count}),
	}
	return x.Builder().CustomCall(handlerName, attributes, []hlo.Type{x.Type()}, x, rows, updates)[0]
}
