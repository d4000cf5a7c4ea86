package hlo

import "math"

// PagedAttentionName names the composite that Paged.Attend builds. Its operands are the query, the table, the lengths, the
// offsets and the pools. Its attributes are "before", "after", "log_sums" and the bits of "soft_cap".
const PagedAttentionName = "paged_attention"

// Paged describes sequences whose keys and values lie in pages, and whose queries lie end to end.
type Paged struct {
	// Pools holds keys and then values, each as [pages, slots, heads, width]. Or it is one such array, in which each
	// head's key is followed by its value.
	Pools []Value
	// These are Int32. Table has a row of pages for each sequence, and Lengths counts its keys, which must fit those. Its
	// queries are those from one of the Offsets to the next, and the last of them has the position of its last key.
	Table, Lengths, Offsets Value
	// A query sees this many keys before and after its own. A negative number sets no bound.
	Before, After int
	// SoftCap bounds the scores with a tanh, unless it is zero.
	SoftCap float64
}

// Paged recovers the description from the composite's operands, the first of which is the query.
func (in Instr) Paged(operands []Value) Paged {
	a := in.Attributes()
	if a.Has(PaddedAttribute) {
		operands = operands[:len(operands)-1]
	}
	return Paged{operands[4:], operands[1], operands[2], operands[3], a.Int("before"), a.Int("after"), math.Float64frombits(uint64(a.Int("soft_cap")))}
}

// KeyHeads returns the number of heads that the keys have.
func (p Paged) KeyHeads() int { return p.Pools[0].Dim(2) * len(p.Pools) / 2 }

// Locate returns the sequence and the position of each of some queries, and whether it is in a sequence at all.
func (p Paged) Locate(queries int) (sequence, position, isInside Value) {
	token, ends := p.Table.b.Iota(Int32, []int{queries}, 0), p.Offsets.Narrow(0, 1, p.Lengths.Dim(0))
	sequence = ends.Le(token.Unsqueeze(1)).Convert(Int32).Sum(1)
	fromEnd := ends.Gather([]int{0}, sequence).Sub(token)
	return sequence, p.Lengths.Gather([]int{0}, sequence).Sub(fromEnd), fromEnd.Gt(0).And(token.Ge(p.Offsets.At(0, 0)))
}

// Place returns the page and the slot of positions in sequences.
func (p Paged) Place(sequence, position Value) []Value {
	slots := p.Pools[0].Size(1).Convert(Int32)
	return []Value{p.Table.Gather([]int{0, 1}, sequence, position.Div(slots)), position.Rem(slots)}
}

// The body takes this many keys of each query at a time.
const pagedBlock = 32

// Attend takes a query of [tokens, heads, width] that has been scaled, in the dtype of the arithmetic. It returns the output
// and, if those are wanted, the log of each softmax's sum. A query that sees no key gets zeros. Nothing that a query does not
// see can reach its results, not even a NaN.
func (p Paged) Attend(query Value, wantsLogSums bool) []Value {
	attributes := append(query.PrecisionAttributes(), IntAttribute("before", p.Before), IntAttribute("after", p.After),
		IntAttribute("soft_cap", int(math.Float64bits(p.SoftCap))), BoolAttribute("log_sums", wantsLogSums))
	return Composite(PagedAttentionName, attributes, append([]Value{query, p.Table, p.Lengths, p.Offsets}, p.Pools...), func(params []Value) []Value {
		p.Table, p.Lengths, p.Offsets, p.Pools = params[1], params[2], params[3], params[4:]
		output, logSums := p.body(params[0])
		if wantsLogSums {
			return []Value{output, logSums}
		}
		return []Value{output}
	})
}

// body walks all queries through their keys together, for as long as the longest needs.
func (p Paged) body(query Value) (output, logSums Value) {
	b, dtype, tokens, heads := query.b, query.DType(), query.Dim(0), p.KeyHeads()
	sequence, position, isInside := p.Locate(tokens)
	first, end := position.Full(0), isInside.Select(p.Lengths.Gather([]int{0}, sequence), 0)
	if p.Before >= 0 {
		first = position.Sub(p.Before).Max(0)
	}
	if p.After >= 0 {
		end = end.Min(position.Add(p.After + 1))
	}
	grouped, perHead := query.Reshape(tokens, heads, query.Dim(1)/heads, query.Dim(2)), []int{tokens, heads, query.Dim(1) / heads}
	state := []Value{b.Zeros(dtype, append(perHead, p.Pools[len(p.Pools)-1].Dim(3))...), b.Zeros(dtype, perHead...), b.Zeros(dtype, perHead...).Add(-dtype.LargestFloat())}
	blocks := end.Sub(first).Amax(0).Add(pagedBlock - 1).Div(pagedBlock)
	state = For(blocks.Const(0), blocks, state, func(i Value, state []Value) []Value {
		positions := b.Iota(Int32, []int{tokens, pagedBlock}, 1).Add(first.Add(i.Mul(pagedBlock)).Unsqueeze(1))
		isSeen, place := positions.Lt(end.Unsqueeze(1)), p.Place(sequence.Unsqueeze(1), positions)
		key := p.Pools[0].Gather([]int{0, 1}, place...).Convert(dtype)
		value := p.Pools[len(p.Pools)-1].Gather([]int{0, 1}, place...).Convert(dtype)
		if len(p.Pools) == 1 {
			pairs := key.Reshape(tokens, pagedBlock, heads, 2, key.Dim(3))
			key, value = pairs.At(3, 0), pairs.At(3, 1)
		}
		scores := grouped.Dot(key, Contraction{[]int{0, 1}, []int{0, 2}, []int{3}, []int{3}})
		if p.SoftCap != 0 {
			scores = scores.Div(p.SoftCap).Tanh().Mul(p.SoftCap)
		}
		scores = isSeen.Unsqueeze(1, 2).Select(scores, math.Inf(-1))
		top := state[2].Max(scores.Amax(3))
		weights, decay := scores.Sub(top.Unsqueeze(3)).Exp(), state[2].Sub(top).Exp()
		added := weights.Dot(isSeen.Unsqueeze(2, 3).Select(value, 0), Contraction{[]int{0, 1}, []int{0, 2}, []int{3}, []int{1}})
		return []Value{state[0].Mul(decay.Unsqueeze(3)).Add(added), state[1].Mul(decay).Add(weights.Sum(3)), top}
	})
	sums := state[1]
	output = state[0].Div(sums.Eq(0).Select(1, sums).Unsqueeze(3))
	return output.Reshape(tokens, query.Dim(1), output.Dim(3)), sums.Log().Add(state[2]).Reshape(tokens, query.Dim(1))
}

// HasPaddedHeads reports whether the composite has padding in more than its numbers of queries, sequences and pages.
func (in Instr) HasPaddedHeads(operands []Value) bool {
	for _, at := range [][2]int{{0, 1}, {0, 2}, {4, 1}, {4, 2}, {4, 3}} {
		if in.TrueSize(operands, at[0], at[1]).Exists() {
			return true
		}
	}
	return false
}
