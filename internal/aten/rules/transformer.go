package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// nn.MultiheadAttention and nn.TransformerEncoderLayer call these when they need no gradients.
// Tensors are [batch, length, width].
func init() {
	aten.RegisterN("_native_multi_head_attention", func(c *aten.Call) []hlo.Value {
		output, weights := multiHeadAttention(c, c.Int("num_head"), c.RealOpMath("query"), c.RealOpMath("key"), c.RealOpMath("value"))
		switch {
		case !c.Bool("need_weights") || output.IsEmpty():
			weights = hlo.Value{}
		case c.Bool("average_attn_weights"):
			weights = weights.Mean(1)
		}
		return allNarrowed(c, output, weights)
	}).Heavy()

	aten.RegisterN("_nested_tensor_from_mask_left_aligned", func(c *aten.Call) []hlo.Value {
		c.Return(0, aten.BoolArg(c.Measured()[0] == 0))
		return []hlo.Value{{}}
	}).Measuring(func(c *aten.Call) hlo.Value {
		mask := c.Tensor("mask")
		c.Require(mask.DType() == hlo.Bool && mask.Rank() == 2, "the mask must be a matrix of bools")
		return mask.Iota(1).Lt(mask.Convert(hlo.Int32).Sum(1).Unsqueeze(1)).Ne(mask).Any(0, 1)
	})

	aten.Register("_transformer_encoder_layer_fwd", func(c *aten.Call) hlo.Value {
		residual := func(x hlo.Value, norm string, block func(hlo.Value) hlo.Value) hlo.Value {
			normalized := func(x hlo.Value) hlo.Value {
				mean, variance := normalization{x: x, over: []int{2}}.moments()
				standard := x.Sub(mean).Mul(variance.Add(c.Scalar("eps", x.DType())).Rsqrt())
				return standard.Mul(c.RealOpMath("norm_weight_" + norm)).Add(c.RealOpMath("norm_bias_" + norm))
			}
			if c.Bool("norm_first") {
				return x.Add(block(normalized(x)))
			}
			return normalized(x.Add(block(x)))
		}
		x := residual(c.RealOpMath("src"), "1", func(x hlo.Value) hlo.Value {
			output, _ := multiHeadAttention(c, c.Int("num_heads"), x, x, x)
			return output
		})
		return residual(x, "2", func(x hlo.Value) hlo.Value {
			hidden := projected(c, x, c.Tensor("ffn_weight_1"), c.RealOpMath("ffn_bias_1"))
			active := hidden.Max(0)
			if c.Bool("use_gelu") {
				active = hidden.Mul(hidden.Mul(1 / math.Sqrt2).Erf().Add(1).Mul(0.5))
			}
			return projected(c, active, c.Tensor("ffn_weight_2"), c.RealOpMath("ffn_bias_2"))
		})
	}).Heavy()
}

func projected(c *aten.Call, x, weight, bias hlo.Value) hlo.Value {
	return c.Narrowed(x).Dot(weight, hlo.Contraction{Left: []int{2}, Right: []int{1}}).Add(bias)
}

// The value of mask_type for a mask of [batch, keys].
const keyPaddingMask = 1

func multiHeadAttention(c *aten.Call, heads int, inputs ...hlo.Value) (output, weights hlo.Value) {
	dims, width := inputs[0].Dims(), c.Int("embed_dim")
	matrix, bias := c.Tensor("qkv_weight"), c.RealOpMath("qkv_bias")
	c.Require(len(dims) == 3 && dims[2] == width && matrix.Dim(0) == 3*width && bias.Dim(0) == 3*width, "the projections do not match the input")
	for i, x := range inputs {
		c.Require(slices.Equal(x.Dims(), dims), "query, key and value must have one size")
		x = projected(c, x, matrix.Narrow(0, i*width, width), bias.Narrow(0, i*width, width))
		inputs[i] = c.Narrowed(x).Reshape(dims[0], dims[1], heads, width/heads).MoveDim(2, 1)
	}
	scores := inputs[0].MatMul(inputs[1].MoveDim(3, 2))
	scores = scores.Mul(inputs[0].Size(3).Convert(scores.DType()).Rsqrt())
	if c.Has("mask") {
		hidden := c.Tensor("mask").Convert(hlo.Bool)
		if hidden.Rank() == 2 && c.Has("mask_type") && c.Int("mask_type") == keyPaddingMask {
			hidden = hidden.Unsqueeze(1, 2)
		}
		scores = hidden.BroadcastTo(scores.Dims()).Select(math.Inf(-1), scores)
	}
	weights = softmaxOver(scores, []int{3})
	mixed := c.Narrowed(weights).MatMul(inputs[2]).MoveDim(1, 2).Reshape(dims...)
	return projected(c, mixed, c.Tensor("proj_weight"), c.RealOpMath("proj_bias")), weights
}
