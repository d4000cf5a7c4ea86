package tpu

import (
	"math/bits"
	"slices"

	"torchtpu-go/internal/hlo"
)

// The kernel takes this many keys at a time, which fill 4 MiB of fast memory for 8 heads of 128 in bfloat16. It takes at
// most this many queries, as it does by default.
const pagedKeys, pagedQueries = 512, 32

// The table lies in the chip's scalar memory, which is 1 MiB from v4 on.
const mostTableEntries = 1 << 17

// PageShape rounds the heads of a cache and their width up to what the kernel takes, for elements of so many bytes. A token's
// keys and values must fill the chip's tiles, which are 1, 2, 4 or 8 words high.
func PageShape(heads, width, size int) []int {
	words := (heads*size + 1) / 2
	words = min(1<<bits.Len(uint(words-1)), roundedUp(words, 8))
	return []int{2 * words / size, roundedUp(width, lanes)}
}

// raggedPaged gives causal attention to JAX's ragged paged attention.
func (p Pallas) raggedPaged(in hlo.Instr, given []hlo.Value) []hlo.Value {
	query, a := given[0], in.Paged(given)
	pool, tokens := a.Pools[0], query.Dim(0)
	if len(a.Pools) > 1 || len(in.Results()) > 1 || a.After != 0 || in.Attributes().Has(hlo.PaddedAttribute) || query.DType() != hlo.Float32 || query.IsEmpty() ||
		pool.DType() == hlo.Float16 || !slices.Equal(PageShape(a.KeyHeads(), pool.Dim(3), pool.DType().Size()), []int{a.KeyHeads(), pool.Dim(3)}) || a.Table.Type().Elements() > mostTableEntries {
		return nil
	}
	dtype := hlo.BFloat16
	if pool.DType() == hlo.Float32 {
		dtype = hlo.Float32
	}
	queries := min(roundedUp(tokens, 8), pagedQueries)
	padded := query.Convert(dtype).Resize(hlo.With(query.Dims(), 0, roundedUp(tokens, queries)))
	// The kernel starts to fetch a sequence's keys before it knows that there are any, and a core halts if a fetch is left
	// over. So there is at least one query, each sequence has a key, and the sequences end with the last that has a query.
	sequences := a.Lengths.Dim(0)
	ends := a.Offsets.Narrow(0, 1, sequences).Max(1).Min(tokens)
	count := ends.Lt(ends.Amax(0)).Convert(hlo.Int32).Sum(0).Add(1).Reshape(1)
	options := map[string]any{"num_queries_per_block": queries, "num_kv_pages_per_block": min(max(pagedKeys/pool.Dim(1), 1), a.Table.Dim(1))}
	if a.Before >= 0 {
		options["sliding_window"] = a.Before + 1
	}
	if a.SoftCap != 0 {
		options["soft_cap"] = a.SoftCap
	}
	// The lengths are data, so the cost is that of sequences that fill half of their room.
	keys := float64(a.Table.Dim(1) * pool.Dim(1) / 2)
	scores := float64(tokens*query.Dim(1)) * keys
	output := p.call(kernelCall{
		function: "ragged_paged", options: options, precision: in.Precision(), results: []hlo.Type{padded.Type()},
		arguments: []hlo.Value{padded, pool, a.Lengths.Max(1), a.Table, ends.Pad(0, []int{1}, []int{0}, nil), count},
		cost: kernelCost{
			flops: 2 * scores * p.matrixFLOPs(query.Dim(2), dtype, in.Precision()), neededFLOPs: 4 * scores * float64(query.Dim(2)), scores: scores,
			unreadBytes: max(pool.Type().Bytes()-min(sequences, tokens)*int(keys)*pool.Dim(2)*pool.Dim(3)*pool.DType().Size(), 0),
		},
	})[0]
	_, position, isInside := a.Locate(tokens)
	return []hlo.Value{isInside.And(position.Ge(0)).Unsqueeze(1, 2).Select(output.Resize(query.Dims()).Convert(hlo.Float32), 0)}
}
