package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// These are the ops behind varlen_attn and attention on jagged tensors. With offsets, their tensors are [tokens, heads,
// width], and hold one document after another. Otherwise they are [batch, length, heads, width].
//
// The offsets are data, so that one program serves every packing. The lengths of the longest documents are not needed.
func init() {
	aten.RegisterN("_flash_attention_forward", func(c *aten.Call) []hlo.Value {
		key := dropoutKey(c)
		if c.Has("block_table") {
			output, logSums := attendToPages(c)
			return []hlo.Value{output, logSums, key.Convert(hlo.Uint64), c.Zeros(hlo.Uint64), c.Zeros(output.DType(), 0)}
		}
		p := packedOf(c, key)
		result := p.forward()
		if p.value.Dim(3) == p.query.Dim(3) {
			c.StridesLike(0, "query")
		}
		return []hlo.Value{
			p.tokensFirst(result.output), p.perQuery(result.trueLogSums()), key.Convert(hlo.Uint64), c.Zeros(hlo.Uint64), c.Zeros(p.query.DType(), 0),
		}
	}).Branching(hasDropout).Varying("max_q", "max_k").Heavy()

	aten.Register("_flash_attention_forward_no_dropout_inplace", func(c *aten.Call) hlo.Value {
		c.Require(c.Branch() == 0, "it takes no dropout")
		if c.Has("block_table") {
			output, logSums := attendToPages(c)
			c.Update("out", output)
			return logSums
		}
		p := packedOf(c, hlo.Value{})
		result := p.forward()
		c.Update("out", p.tokensFirst(result.output))
		return p.perQuery(result.trueLogSums())
	}).Branching(hasDropout).Varying("max_q", "max_k").Heavy()

	aten.RegisterN("_flash_attention_backward", func(c *aten.Call) []hlo.Value {
		p := packedOf(c, c.Converted("rng_state", hlo.Uint32))
		p.grad, p.output = zeroedUnless(p.hasQuery, p.headsFirst(c.Tensor("grad_out"))), p.headsFirst(c.Tensor("out"))
		p.logSums = finiteLogSums(c.Tensor("logsumexp").Reshape(p.query.Dims()[:3]...))
		if c.Has("grad_logsumexp") {
			p.toLogSums = c.Tensor("grad_logsumexp").Reshape(p.query.Dims()[:3]...)
		}
		gradients := p.backward(false)
		for i, name := range []string{"query", "key", "value"} {
			gradients[i] = p.tokensFirst(gradients[i])
			c.StridesLike(i, name)
		}
		return gradients
	}).Branching(hasDropout).Varying("max_q", "max_k").Heavy()
}

type packed struct {
	attention
	hasOffsets bool
	// hasQuery is true for each query that belongs to a document.
	hasQuery hlo.Value
}

func (p packed) headsFirst(x hlo.Value) hlo.Value {
	if p.hasOffsets {
		x = x.Unsqueeze(0)
	}
	return x.Transpose(0, 2, 1, 3)
}

func (p packed) tokensFirst(x hlo.Value) hlo.Value { return p.perQuery(x.Transpose(0, 2, 1, 3)) }

// perQuery drops the batch that headsFirst has added.
func (p packed) perQuery(x hlo.Value) hlo.Value {
	if p.hasOffsets {
		return x.Squeeze(0)
	}
	return x
}

func declineRareOptions(c *aten.Call) {
	if c.Has("alibi_slopes") || c.Has("q_descale") || c.Bool("return_debug_mask") || !c.Has("cum_seq_q") && c.Has("seqused_k") {
		aten.Decline("it takes no ALiBi slopes, scales or debug mask, and seqused_k only with offsets")
	}
}

func packedOf(c *aten.Call, randomKey hlo.Value) packed {
	declineRareOptions(c)
	p := packed{hasOffsets: c.Has("cum_seq_q")}
	query, key, value := c.Tensor("query"), c.Tensor("key"), c.Tensor("value")
	var queries, keys documents
	if p.hasOffsets {
		queries, keys = documentsOf(c, "cum_seq_q", query), documentsOf(c, "cum_seq_k", key).used(c)
	} else {
		queries, keys = oneDocument(query), oneDocument(key)
	}
	c.Require(queries.starts.Dim(0) == keys.starts.Dim(0), "queries and keys must have the same number of documents")
	query, key, value = p.headsFirst(query), p.headsFirst(key), p.headsFirst(value)
	c.Require(key.Dim(1) > 0 && query.Dim(1)%key.Dim(1) == 0, "the heads of the key must divide those of the query")

	// What lies between documents may be anything, as in a cache, and a NaN there would cost a second pass at each call.
	document, hasQuery := queries.locate(query.Dim(2))
	_, hasKey := keys.locate(key.Dim(2))
	p.attention = attentionOn(c, zeroedUnless(hasQuery, query), zeroedUnless(hasKey, key), zeroedUnless(hasKey, value), randomKey)
	p.hasQuery, p.hasDocuments = hasQuery, p.hasOffsets

	of := func(x hlo.Value) hlo.Value { return x.Gather([]int{0}, document) }
	p.first, p.end = of(keys.starts), hasQuery.Select(of(keys.ends), 0)
	// Windows are measured from the key that is as far from its document's end as the query is.
	diagonal := of(keys.ends).Sub(of(queries.ends)).Add(document.Iota(0))
	if left, ok := windowSize(c, "window_size_left"); ok {
		p.first = p.first.Max(diagonal.Sub(left))
	}
	if right, ok := windowSize(c, "window_size_right"); c.Bool("is_causal") {
		p.end = p.end.Min(diagonal.Add(1))
	} else if ok {
		p.end = p.end.Min(diagonal.Add(right + 1))
	}
	return p
}

func windowSize(c *aten.Call, name string) (size int, isBounded bool) {
	if !c.Has(name) || c.Int(name) < 0 || c.Int(name) > math.MaxInt32/2 {
		return 0, false
	}
	return c.Int(name), true
}

func zeroedUnless(isKept, x hlo.Value) hlo.Value { return isKept.Unsqueeze(1).Select(x, 0) }

// documents holds Int32 vectors with the first token of each document, and the token after its last.
type documents struct{ starts, ends hlo.Value }

func oneDocument(x hlo.Value) documents {
	ends := x.Size(1).Convert(hlo.Int32).Reshape(1)
	return documents{ends.Full(0), ends}
}

func documentsOf(c *aten.Call, name string, tokens hlo.Value) documents {
	c.Require(c.Has(name), "%s is missing", name)
	offsets := checkedOffsets(c, name, tokens, 0)
	c.Require(!offsets.IsEmpty(), "%s is empty", name)
	count := offsets.Dim(0) - 1
	return documents{offsets.Narrow(0, 0, count), offsets.Narrow(0, 1, count)}
}

// used shortens the documents of a cache to the keys that have been written.
func (d documents) used(c *aten.Call) documents {
	if !c.Has("seqused_k") {
		return d
	}
	counts, room := c.Tensor("seqused_k"), d.ends.Sub(d.starts)
	c.Require(counts.DType().IsInteger() && counts.Rank() == 1 && counts.Dim(0) == room.Dim(0), "seqused_k must have an integer for each document")
	isBad := counts.Lt(0).Or(counts.Gt(room.Convert(counts.DType())))
	c.Fail(isBad, fault.Runtime, "seqused_k must be between 0 and the number of keys that its document has room for")
	return documents{d.starts, d.starts.Add(isBad.Select(0, counts).Convert(hlo.Int32))}
}

// locate returns the document of each token, and whether it lies in one at all.
func (d documents) locate(tokens int) (document, isInside hlo.Value) {
	positions := d.starts.Builder().Iota(hlo.Int32, []int{tokens}, 0)
	document = bisect(d.starts, positions, true).Convert(hlo.Int32).Sub(1)
	return document, document.Ge(0).And(positions.Lt(d.ends.Gather([]int{0}, document)))
}
