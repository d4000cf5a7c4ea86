package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// torch.tpu.ops.paged_attention documents the arguments. Its checks are on ranges alone, which the host can settle for
// what it has uploaded. A check that it could not settle would make each write keep a copy of the cache.
func init() {
	aten.RegisterOwn("torchtpu::paged_attention", func(c *aten.Call) []hlo.Value {
		query, pages := c.Tensor("query"), c.Tensor("pages")
		p := pagedOf(c, "table", "lengths", c.Converted("offsets", hlo.Int32), pages)
		c.Fail(anywhere(p.Lengths.Gt(p.Table.Size(1).Mul(pages.Size(1)).Convert(hlo.Int32))), fault.Runtime, "a length is more than its row of the table has room for")
		c.Fail(anywhere(p.Table.Lt(0).Or(p.Table.Ge(pages.Size(0).Convert(hlo.Int32)))), fault.Index, "the table names a page that is out of range")
		p.Before, p.SoftCap = c.Int("window")-1, c.Float("soft_cap")

		// A TPU's pages may have more heads than the model, and wider ones. Those hold zeros.
		tokens, heads, width, wide := query.Dim(0), p.KeyHeads(), pages.Dim(3), aten.OpMathType(query.DType())
		stored := func(name string) hlo.Value {
			x := c.Tensor(name).Resize([]int{tokens, heads, width})
			if pages.DType().Size() > 1 {
				return x.Convert(pages.DType())
			}
			x = x.Convert(wide).Div(c.Scalar(name+"_scale", wide))
			if pages.DType() == hlo.Int8 {
				return x.Round().Max(math.MinInt8).Min(math.MaxInt8).Convert(hlo.Int8)
			}
			return x.Max(-pages.DType().LargestFloat()).Min(pages.DType().LargestFloat()).Convert(pages.DType())
		}
		sequence, position, isInside := p.Locate(tokens)
		place := p.Place(sequence, position)
		place[0] = isInside.And(position.Ge(0)).Select(place[0], -1)
		written := pages.Scatter([]int{0, 1}, place, hlo.Stack(2, stored("key"), stored("value")).Reshape(tokens, 2*heads, width), hlo.Replace)
		c.Update("pages", written)
		// A failed check undoes the write. If attention read the pages from before that, both would have to exist.
		p.Pools[0] = c.Restoring(1, written, pages)

		scale := c.Scalar("scale", wide)
		if pages.DType().Size() == 1 {
			scale = scale.Mul(c.Scalar("key_scale", wide))
		}
		scaled := query.Convert(wide).Mul(scale).Resize([]int{tokens, query.Dim(1) / c.View("key").Sizes[1] * heads, width})
		output := p.Attend(scaled, false)[0].Resize(query.Dims())
		if pages.DType().Size() == 1 {
			output = output.Mul(c.Scalar("value_scale", wide))
		}
		return []hlo.Value{output.Convert(query.DType())}
	}).Fixed("soft_cap").Heavy()
}

func pagedOf(c *aten.Call, table, lengths string, offsets hlo.Value, pools ...hlo.Value) hlo.Paged {
	p := hlo.Paged{Pools: pools, Table: c.Converted(table, hlo.Int32), Lengths: c.Converted(lengths, hlo.Int32), Offsets: offsets}
	c.Require(p.Table.Rank() == 2 && !p.Table.IsEmpty() && pools[0].Rank() == 4 && !pools[0].IsEmpty(), "%s must be a matrix, and the keys must be in pages", table)
	c.Require(p.Lengths.Rank() == 1 && p.Lengths.Dim(0) == p.Table.Dim(0) && offsets.Dim(0) == p.Table.Dim(0)+1, "%s and %s must have an entry for each sequence", table, lengths)
	return p
}

// attendToPages is varlen_attn with a block_table. Its log sums are [heads, tokens].
func attendToPages(c *aten.Call) (output, logSums hlo.Value) {
	declineRareOptions(c)
	c.Require(c.Has("cum_seq_q") && c.Has("seqused_k") && c.Branch() == 0, "a block_table needs offsets and seqused_k, and takes no dropout")
	query, key := c.Tensor("query"), c.Tensor("key")
	p := pagedOf(c, "block_table", "seqused_k", checkedOffsets(c, "cum_seq_q", query, 0), key, c.Tensor("value"))
	c.Require(query.Rank() == 3 && key.Dim(2) > 0 && query.Dim(1)%key.Dim(2) == 0, "the heads of the key must divide those of the query")
	slots := key.Size(1).Convert(hlo.Int32)
	isBad := p.Lengths.Lt(0).Or(p.Lengths.Gt(p.Table.Size(1).Convert(hlo.Int32).Mul(slots)))
	c.Fail(isBad, fault.Runtime, "seqused_k must be between 0 and the number of keys that its document has room for")
	p.Lengths = isBad.Select(0, p.Lengths)
	isUsed := p.Table.Iota(1).Mul(slots).Lt(p.Lengths.Unsqueeze(1))
	c.Fail(isUsed.And(p.Table.Lt(0).Or(p.Table.Ge(key.Size(0).Convert(hlo.Int32)))), fault.Index, "block_table names a page that is out of range")

	p.Before, p.After = -1, -1
	if left, isBounded := windowSize(c, "window_size_left"); isBounded {
		p.Before = left
	}
	if right, isBounded := windowSize(c, "window_size_right"); c.Bool("is_causal") {
		p.After = 0
	} else if isBounded {
		p.After = right
	}
	wide := aten.OpMathType(query.DType())
	scale := query.Size(2).Convert(wide).Rsqrt()
	if c.Has("scale") {
		scale = c.Scalar("scale", wide)
	}
	results := p.Attend(query.Convert(wide).Mul(scale), true)
	return results[0].Convert(query.DType()), results[1].Transpose(1, 0)
}
