package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// Tensors are [batch, heads, length, width]. Inside, heads are split into [key heads, group].
func init() {
	aten.RegisterN("_scaled_dot_product_fused_attention_overrideable", func(c *aten.Call) []hlo.Value {
		key := c.Zeros(graph.KeyType.DType, graph.KeyType.Dims...)
		if c.Branch() != 0 {
			key = c.RandomKey()
		}
		a := attentionOf(c, "attn_bias")
		output, logSums := a.forward(key)
		c.Return(4, aten.IntArg(a.query.Dim(3)))
		c.Return(5, aten.IntArg(a.key.Dim(2)))
		// Autograd hands the seventh result to the backward op, which draws the same mask from it.
		return []hlo.Value{output, logSums, {}, {}, {}, {}, key, c.Zeros(hlo.Int64, 0), {}}
	}).Branching(hasDropout).Heavy()

	aten.RegisterN("_scaled_dot_product_fused_attention_overrideable_backward", func(c *aten.Call) []hlo.Value {
		gradients, toScores := attentionOf(c, "attn_bias").backward(c.Tensor("philox_seed"))
		for i, name := range []string{"query", "key", "value"} {
			c.StridesLike(i, name)
		}
		var toBias hlo.Value
		if mask := c.Ints("grad_input_mask"); c.Has("attn_bias") && mask[3] != 0 {
			bias := c.View("attn_bias")
			toBias = sumToShape(toScores, bias.Sizes).Convert(bias.DType)
		}
		return append(gradients, toBias)
	}).Branching(hasDropout).Varying("max_q", "max_k").Heavy()

	// Graphs that were exported on a CPU call these two.
	aten.RegisterN("_scaled_dot_product_flash_attention_for_cpu", func(c *aten.Call) []hlo.Value {
		c.Require(c.Branch() == 0 && c.View("value").Sizes[3] == c.View("query").Sizes[3], "it takes no dropout, and heads of one width")
		output, logSums := attentionOf(c, "attn_mask").forward(hlo.Value{})
		c.Order(1, []int{0, 2, 1})
		return []hlo.Value{output, logSums}
	}).Branching(hasDropout).Heavy()
	aten.RegisterN("_scaled_dot_product_flash_attention_for_cpu_backward", func(c *aten.Call) []hlo.Value {
		c.Require(c.Branch() == 0, "it takes no dropout")
		gradients, _ := attentionOf(c, "attn_mask").backward(hlo.Value{})
		for i := range gradients {
			c.Order(i, []int{0, 2, 1, 3})
		}
		return gradients
	}).Branching(hasDropout).Heavy()
}

// forward returns the output, and the logarithm of each softmax's denominator.
func (a attention) forward(randomKey hlo.Value) (output, logSums hlo.Value) {
	// A row that is masked out entirely gives zeros, as on the CPU.
	top := a.scores.Amax(4)
	top = top.IsFinite().Select(top, 0)
	powers := a.scores.Sub(top.Unsqueeze(4)).Exp()
	total := powers.Sum(4)
	total = total.Eq(0).Select(1, total)
	output = a.overKeys(a.dropped(powers, randomKey), a.value).Div(total.Unsqueeze(4))
	if query := a.c.View("query"); a.value.Dim(3) == query.Sizes[3] {
		a.c.StridesLike(0, "query")
	}
	return a.merged(a.c.Narrowed(output)), a.merged(top.Add(total.Log()))
}

// backward returns the gradients of the query, key and value, and that of the scores.
func (a attention) backward(randomKey hlo.Value) (gradients []hlo.Value, toScores hlo.Value) {
	c := a.c
	grad := a.split(c.Tensor("grad_out"))
	weights := a.scores.Sub(a.split(c.Tensor("logsumexp")).Unsqueeze(4)).Exp()
	toWeights := a.dropped(a.overWidth(grad, a.value), randomKey)
	// These two are equal but for rounding. The first is shorter, and the CPU takes the second with dropout.
	expected := aten.Widened(grad).Mul(aten.Widened(a.split(c.Tensor("out")))).Sum(4)
	if c.Has("dropout_p") && c.Branch() != 0 {
		// The logarithm of a large sum is coarse, and the second needs weights that add up to one.
		total := weights.Sum(4)
		weights = weights.Div(total.Eq(0).Select(1, total).Unsqueeze(4))
		expected = weights.Mul(toWeights).Sum(4)
	}
	toScores = weights.Mul(toWeights.Sub(expected.Unsqueeze(4)))
	return allNarrowed(c,
		a.merged(a.overKeys(toScores, a.key).Mul(a.scale)),
		a.overQueries(toScores, a.query).Mul(a.scale),
		a.overQueries(a.dropped(weights, randomKey), grad),
	), a.merged(toScores)
}

func hasDropout(a aten.Args) int { return aten.BoolArg(a.Get("dropout_p").Float != 0).Int }

type attention struct {
	c                 *aten.Call
	query, key, value hlo.Value
	// scores is [batch, key heads, group, queries, keys], scaled and masked.
	scale, scores hlo.Value
}

func attentionOf(c *aten.Call, biasName string) attention {
	query := c.Tensor("query")
	a := attention{c: c, key: c.Tensor("key"), value: c.Tensor("value")}
	c.Require(query.Rank() == 4 && query.DType().IsFloat(), "the query cannot be %v", query.Type())
	c.NarrowDType, a.query = query.DType(), a.split(query)
	dtype := aten.OpMathType(query.DType())
	a.scale = query.Size(3).Convert(dtype).Rsqrt()
	if c.Has("scale") {
		a.scale = c.Scalar("scale", dtype)
	}
	a.scores = a.overWidth(a.query, a.key).Mul(a.scale)
	if c.Has(biasName) {
		c.Require(c.View(biasName).DType.IsFloat(), "the mask must hold floats")
		bias := c.Tensor(biasName).Convert(dtype).BroadcastTo(hlo.With(query.Dims(), 3, a.key.Dim(2)))
		a.scores = a.scores.Add(a.split(bias))
	}
	if c.Bool("is_causal") {
		a.scores = a.scores.Iota(4).Le(a.scores.Iota(3)).Select(a.scores, c.Lowest(dtype))
	}
	return a
}

func (a attention) split(x hlo.Value) hlo.Value {
	return x.Reshape(append([]int{x.Dim(0), a.key.Dim(1), x.Dim(1) / a.key.Dim(1)}, x.Dims()[2:]...)...)
}

func (a attention) merged(x hlo.Value) hlo.Value {
	return x.Reshape(append([]int{x.Dim(0), x.Dim(1) * x.Dim(2)}, x.Dims()[3:]...)...)
}

// matmul multiplies within each batch and key head, in the dtype of the inputs.
func (a attention) matmul(x, y hlo.Value, left, right []int) hlo.Value {
	heads := []int{0, 1}
	return x.Convert(y.DType()).Dot(y, hlo.Contraction{LeftBatch: heads, RightBatch: heads, Left: left, Right: right})
}

func (a attention) overWidth(x, y hlo.Value) hlo.Value { return a.matmul(x, y, []int{4}, []int{3}) }
func (a attention) overKeys(x, y hlo.Value) hlo.Value  { return a.matmul(x, y, []int{4}, []int{2}) }

func (a attention) overQueries(x, y hlo.Value) hlo.Value {
	return a.matmul(x, y, []int{2, 3}, []int{2, 3})
}

func (a attention) dropped(weights, key hlo.Value) hlo.Value {
	if a.c.Branch() == 0 {
		return weights
	}
	dropped, _ := dropout(a.c, weights, key, "dropout_p")
	return dropped
}

// sumToShape undoes a broadcast from dims.
func sumToShape(x hlo.Value, dims []int) hlo.Value {
	lead := x.Rank() - len(dims)
	summed := slices.DeleteFunc(x.AllDims(), func(d int) bool { return d >= lead && dims[d-lead] != 1 })
	return x.Sum(summed...).Reshape(dims...)
}
