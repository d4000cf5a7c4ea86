package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// Flex attention takes a score_mod and a mask_mod from the user. Python traces them together, on one tile, as a
// callee that returns the new scores and the mask. For a backward pass it also takes the gradient of the new
// scores, and returns that of the old ones and those of the tensors that score_mod captures.
//
// Its statistics are logarithms to the base two, as PyTorch's kernels give them.
func init() {
	aten.RegisterOwn("torchtpu::flex_attention", func(c *aten.Call) []hlo.Value {
		a := flexOf(c)
		result := a.forward()
		a.flex.Fail(result.failures)
		c.Order(0, flexOrder(c.View("query")))
		return []hlo.Value{result.output, result.trueLogSums().Div(math.Ln2), result.top.Div(math.Ln2)}
	}).Calling(flexStandIns).Heavy()

	aten.RegisterOwn("torchtpu::flex_attention_backward", func(c *aten.Call) []hlo.Value {
		a := flexOf(c)
		a.grad, a.output = a.narrowed(c.Tensor("grad_out")), c.Tensor("out")
		a.logSums = finiteLogSums(c.Converted("logsumexp", a.scale.DType()).Mul(math.Ln2))
		if c.Has("grad_logsumexp") {
			a.toLogSums = c.Converted("grad_logsumexp", a.scale.DType()).Div(math.Ln2)
		}
		gradients := a.backward(false)
		for i, name := range []string{"query", "key", "value"} {
			gradients[i] = a.narrowed(sumToShape(aten.Widened(gradients[i]), c.View(name).Sizes))
			c.Order(i, flexOrder(c.View(name)))
		}
		for i, t := range a.flex.capturedGradients() {
			gradients[3+i] = gradients[3+i].Convert(t.DType)
		}
		return gradients
	}).Calling(flexStandIns).Heavy()
}

// flexOrder returns the order in memory of a result that follows v. Its width comes last, wherever that of v is.
func flexOrder(v *tensor.View) []int {
	order := []int{2, 1, 0}
	slices.SortStableFunc(order, func(a, b int) int { return v.Strides[a] - v.Strides[b] })
	slices.Reverse(order)
	return append(order, 3)
}

func flexStandIns(args aten.Args) map[string][]int {
	query, key := args.Get("query").View.Sizes, args.Get("key").View.Sizes
	tile := hlo.With(query, 3, key[2])
	if isLong(tile) {
		tile[2], tile[3] = min(tile[2], blockFor(query)), min(tile[3], blockFor(query))
	}
	return map[string][]int{"scores": tile, "to_scores": tile, "batches": {tile[0]}, "heads": {tile[1]}, "rows": {tile[2]}, "columns": {tile[3]}}
}

// A BlockMask says one of these of each of its blocks, which need not be the size of our tiles.
const (
	hiddenBlock = iota
	// The mask_mod says which of such a block's scores count.
	partialBlock
	fullBlock
)

type flex struct {
	*aten.Callee
	// kinds is [batch or 1, heads or 1, blocks of queries, blocks of keys]. isListed is true where any batch or head
	// has a block that is not hidden.
	kinds, isListed hlo.Value
	blockSizes      []int
}

func flexOf(c *aten.Call) attention {
	a := attention{query: c.Tensor("query")}
	c.Require(a.query.DType().IsFloat() && !a.query.DType().IsFloat8(), "the query cannot be %v", a.query.DType())
	shared := func(name string) hlo.Value {
		x := a.narrowed(c.Tensor(name))
		return x.BroadcastTo(hlo.With(x.Dims(), 0, a.query.Dim(0)))
	}
	a.key, a.value = shared("key"), shared("value")
	scale := *c.Arg("scale")
	a.scale = c.Derive(aten.OpMathType(a.query.DType()), func(aten.Args) aten.Arg { return scale })

	f := &flex{Callee: c.Callee(), blockSizes: c.Ints("block_sizes")}
	columns := (a.key.Dim(2) + f.blockSizes[1] - 1) / f.blockSizes[1]
	f.kinds = listedBlocks(c, "kv", columns, partialBlock)
	if c.Has("full_kv_indices") {
		f.kinds = f.kinds.Max(listedBlocks(c, "full_kv", columns, fullBlock))
	}
	f.isListed = f.kinds.Ne(hiddenBlock).Any(0, 1)
	a.flex = f
	return a
}

// listedBlocks turns the list of blocks in each row of a BlockMask into an array that holds their kind.
func listedBlocks(c *aten.Call, prefix string, columns, kind int) hlo.Value {
	counts, indices := c.Converted(prefix+"_num_blocks", hlo.Int32), c.Converted(prefix+"_indices", hlo.Int32)
	leading := hlo.Range(0, 4-indices.Rank())
	counts, indices = counts.Unsqueeze(leading...), indices.Unsqueeze(leading...)
	places := []hlo.Value{indices.Iota(0), indices.Iota(1), indices.Iota(2), indices.Iota(3).Lt(counts.Unsqueeze(3)).Select(indices, -1)}
	return c.Zeros(hlo.Uint8, hlo.With(indices.Dims(), 3, columns)...).Scatter(hlo.Range(0, 4), places, c.Builder.Int(hlo.Uint8, kind), hlo.Value.Max)
}

// listedFor says of each column of the BlockMask whether any of some queries has a block there that is not hidden.
func (f *flex) listedFor(queries block, count int) hlo.Value {
	size, rows := f.blockSizes[0], f.isListed.Iota(0)
	isNear := rows.Ge(queries.firstOwned.Div(size)).And(rows.Le(queries.firstOwned.Add(count - 1).Div(size)))
	return f.isListed.And(isNear).Any(0)
}

func (f *flex) capturedGradients() []hlo.Type { return f.Results()[3:] }

func (t tile) calleeInputs(scores hlo.Value) map[string]hlo.Value {
	b := scores.Builder()
	return map[string]hlo.Value{
		"scores": t.merged(scores), "rows": t.queries.positions(), "columns": t.keys.positions(),
		"batches": b.Iota(hlo.Int32, t.query.Dims()[:1], 0), "heads": b.Iota(hlo.Int32, t.query.Dims()[1:2], 0),
	}
}

// modified applies the user's functions and the BlockMask to a tile's scores.
func (t tile) modified(scores hlo.Value) scored {
	results, failures := t.flex.Apply(t.calleeInputs(scores))
	kinds := t.flex.kinds
	// The columns are spread first, so that the larger gather copies whole rows.
	for _, d := range []int{3, 2} {
		positions := []block{t.queries, t.keys}[d-2].positions()
		kinds = kinds.Gather([]int{d}, positions.Div(t.flex.blockSizes[d-2])).MoveDim(0, d)
	}
	visible := kinds.Eq(fullBlock).Or(kinds.Eq(partialBlock).And(results[1].Convert(hlo.Bool)))
	return scored{t.split(results[0].Convert(scores.DType())), t.split(visible), scores, failures}
}

// throughModifier takes the gradient of a tile's modified scores back through score_mod.
func (t tile) throughModifier(s scored, toModified hlo.Value) (toScores hlo.Value, toCaptured []hlo.Value) {
	if t.isCareful {
		s.unmodified, toModified = s.visible.Select(s.unmodified, 0), s.visible.Select(toModified, 0)
	}
	inputs := t.calleeInputs(s.unmodified)
	inputs["to_scores"] = t.merged(toModified)
	results, _ := t.flex.Apply(inputs)
	// The derivative of score_mod may be infinite where a score is hidden.
	return s.visible.Select(t.split(results[2].Convert(toModified.DType())), 0), slices.Clone(results[3:])
}
