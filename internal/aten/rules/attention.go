package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// These rules read their arguments, and leave the arithmetic to the composites of attention_body.go.
func init() {
	aten.RegisterN("_scaled_dot_product_fused_attention_overrideable", func(c *aten.Call) []hlo.Value {
		key := dropoutKey(c)
		a := attentionOf(c, "attn_bias", key)
		output, logSums := attend(c, a)
		c.Return(4, aten.IntArg(a.query.Dim(2)))
		c.Return(5, aten.IntArg(a.key.Dim(2)))
		// Autograd hands the seventh result to the backward op, which draws the same mask from it.
		return []hlo.Value{output, logSums, {}, {}, {}, {}, key, c.Zeros(hlo.Int64, 0), {}}
	}).Branching(hasDropout).Heavy()

	aten.RegisterN("_scaled_dot_product_fused_attention_overrideable_backward", func(c *aten.Call) []hlo.Value {
		wantsBias := c.Has("attn_bias") && c.Ints("grad_input_mask")[3] != 0
		gradients := attendBackward(c, attentionOf(c, "attn_bias", c.Tensor("philox_seed")), wantsBias)
		for i, name := range []string{"query", "key", "value"} {
			c.StridesLike(i, name)
		}
		return append(gradients, hlo.Value{})[:4]
	}).Branching(hasDropout).Varying("max_q", "max_k").Heavy()

	// Python differentiates the backward op with this: it is the mask that the forward one has drawn.
	aten.RegisterOwn("torchtpu::kept_by_attention", func(c *aten.Call) []hlo.Value {
		return []hlo.Value{keptIn(c.Tensor("seed"), c.Ints("sizes"), probability(c, "dropout_p", hlo.Float32))}
	})

	// The shim chooses these two wherever the CPU would, since PyTorch's transforms and tools know them.
	aten.RegisterN("_scaled_dot_product_flash_attention_for_cpu", func(c *aten.Call) []hlo.Value {
		c.Require(c.Branch() == 0 && c.View("value").Sizes[3] == c.View("query").Sizes[3], "it takes no dropout, and heads of one width")
		output, logSums := attend(c, attentionOf(c, "attn_mask", hlo.Value{}))
		c.Order(1, []int{0, 2, 1})
		return []hlo.Value{output, logSums}
	}).Branching(hasDropout).Heavy()
	aten.RegisterN("_scaled_dot_product_flash_attention_for_cpu_backward", func(c *aten.Call) []hlo.Value {
		c.Require(c.Branch() == 0, "it takes no dropout")
		gradients := attendBackward(c, attentionOf(c, "attn_mask", hlo.Value{}), false)
		for i := range gradients {
			c.Order(i, []int{0, 2, 1, 3})
		}
		return gradients
	}).Branching(hasDropout).Heavy()
}

func hasDropout(a aten.Args) int { return aten.BoolArg(a.Get("dropout_p").Float != 0).Int }

// dropoutKey draws a key only if there is dropout. The rule must branch on hasDropout.
func dropoutKey(c *aten.Call) hlo.Value {
	if c.Branch() == 0 {
		return c.Zeros(kernel.KeyType.DType, kernel.KeyType.Dims...)
	}
	return c.RandomKey()
}

// attentionOf reads the arguments of the forms of scaled_dot_product_attention.
func attentionOf(c *aten.Call, biasName string, randomKey hlo.Value) attention {
	a := attentionOn(c, c.Tensor("query"), c.Tensor("key"), c.Tensor("value"), randomKey)
	a.isCausal, a.bias = c.Bool("is_causal"), c.Optional(biasName)
	c.Require(!a.bias.Exists() || a.bias.DType().IsFloat(), "the mask must hold floats")
	return a
}

// attentionOn reads the scale and the dropout. The random key is used only with dropout.
func attentionOn(c *aten.Call, query, key, value, randomKey hlo.Value) attention {
	a := attention{query: query, key: key, value: value}
	c.Require(a.query.Rank() == 4 && a.query.DType().IsFloat(), "the query cannot be %v", a.query.Type())
	dtype := aten.OpMathType(a.query.DType())
	a.scale = a.query.Size(3).Convert(dtype).Rsqrt()
	if c.Has("scale") {
		a.scale = c.Scalar("scale", dtype)
	}
	if c.Branch() != 0 {
		a.randomKey, a.probability, a.rescale = randomKey, probability(c, "dropout_p", hlo.Float32), dropoutScale(c, "dropout_p", dtype)
	}
	return a
}

func attend(c *aten.Call, a attention) (output, logSums hlo.Value) {
	if a.value.Dim(3) == a.query.Dim(3) {
		c.StridesLike(0, "query")
	}
	result := a.forward()
	return result.output, result.logSums
}

func attendBackward(c *aten.Call, a attention, wantsBias bool) []hlo.Value {
	a.grad, a.output, a.logSums = c.Tensor("grad_out"), c.Tensor("out"), c.Tensor("logsumexp")
	return a.backward(wantsBias)
}
