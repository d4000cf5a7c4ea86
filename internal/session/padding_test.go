package session

import (
	"fmt"
	"math"
	"testing"

	"torchtpu-go/internal/abi"
	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

const batch, heads, headWidth, width = 2, 2, 4, heads * headWidth

// attentionLayer records the ATen calls and views that PyTorch makes for a layer of self-attention
// with a residual. It returns the layer's output, and that averaged over the sequence.
func attentionLayer(c client, length int, causal bool) *hlo.Func {
	layer := c.op(fmt.Sprintf("test::attention%v(Tensor x, Tensor qkv, Tensor out) -> (Tensor, Tensor)", causal))
	inputs := encode(view{}.reshaped(batch, length, width), view{}.reshaped(width, 3*width), view{}.reshaped(width, width))
	reply := c.must(abi.BeginTrace, layer, inputs, nil)
	c.trace = reply.Int()
	x, qkvWeight, outWeight := nextTensor(reply), nextTensor(reply), nextTensor(reply)

	normed := c.call("aten::native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
		x, []int{width}, nil, nil, 1e-5)
	qkv := c.call(mmSchema, normed.reshaped(batch*length, width), qkvWeight)
	part := func(i int) view {
		return qkv.as(i*width, []int{batch, heads, length, headWidth}, []int{length * 3 * width, headWidth, 3 * width, 1})
	}
	mixed := c.call("aten::_scaled_dot_product_fused_attention_overrideable(Tensor query, Tensor key, Tensor value, Tensor? attn_bias=None, "+
		"float dropout_p=0., bool is_causal=False, bool return_debug_mask=False, *, float? scale=None) "+
		"-> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, Tensor, Tensor, Tensor)",
		part(0), part(1), part(2), nil, 0.0, causal, false, nil)
	y := c.call(addSchema, x, c.call(mmSchema, mixed.reshaped(batch*length, width), outWeight).reshaped(batch, length, width), 1)
	pooled := c.call("aten::mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor", y, []int{1}, false, nil)

	c.must(abi.EndTrace, 0, encode(y, pooled), nil)
	c.trace = 0
	x, qkvWeight, outWeight = c.put(bt.Random(0, batch, length, width)), c.put(bt.Random(0, width, 3*width)), c.put(bt.Random(0, width, width))
	c.must(abi.Call, layer, encode(x, qkvWeight, outWeight), nil)
	return c.backend.Streams[0].Last().Kernel.Func
}

// plainAttentionLayer is the same layer in loops.
func plainAttentionLayer(x, qkvWeight, outWeight bt.Array, causal bool) (y, pooled bt.Array) {
	length := x.Dims[1]
	times := func(row []float64, matrix bt.Array) []float64 {
		product := make([]float64, matrix.Dims[1])
		for i, weight := range matrix.Values {
			product[i%len(product)] += row[i/len(product)] * float64(weight)
		}
		return product
	}
	y, pooled = bt.Array{Dims: x.Dims}, bt.Array{Dims: []int{batch, width}, Values: make([]float32, batch*width)}
	for b := range batch {
		token := func(t int) []float32 { return x.Values[(b*length+t)*width:][:width] }
		var qkv [][]float64
		for t := range length {
			mean, square, normed := 0.0, 0.0, []float64{}
			for _, value := range token(t) {
				mean, square = mean+float64(value)/width, square+float64(value*value)/width
			}
			for _, value := range token(t) {
				normed = append(normed, (float64(value)-mean)/math.Sqrt(square-mean*mean+1e-5))
			}
			qkv = append(qkv, times(normed, qkvWeight))
		}
		for t := range length {
			mixed, totals := make([]float64, width), [heads]float64{}
			for s := 0; s < length && (s <= t || !causal); s++ {
				var scores [heads]float64
				for i := range width {
					scores[i/headWidth] += qkv[t][i] * qkv[s][width+i] / math.Sqrt(headWidth)
				}
				for i := range width {
					mixed[i] += math.Exp(scores[i/headWidth]) * qkv[s][2*width+i]
					totals[i/headWidth] += math.Exp(scores[i/headWidth]) / headWidth
				}
			}
			for i := range mixed {
				mixed[i] /= totals[i/headWidth]
			}
			for i, value := range times(mixed, outWeight) {
				y.Values = append(y.Values, token(t)[i]+float32(value))
				pooled.Values[b*width+i] += y.Values[len(y.Values)-1] / float32(length)
			}
		}
	}
	return y, pooled
}

func TestOnePaddedAttentionProgramIsRightAtThreeLengths(t *testing.T) {
	c := newClient(t)
	qkvWeight, outWeight := bt.Random(1, width, 3*width), bt.Random(2, width, width)
	for _, causal := range []bool{false, true} {
		run := bt.CompilePadded(t, attentionLayer(c, 13, causal), attentionLayer(c, 7, causal))
		for _, length := range []int{3, 10, 16} {
			x := bt.Random(uint64(length), batch, length, width)
			got := run(attentionLayer(c, length, causal), x, qkvWeight, outWeight)
			y, pooled := plainAttentionLayer(x, qkvWeight, outWeight, causal)
			bt.RequireClose(t, got[0], y)
			bt.RequireClose(t, got[1], pooled)
		}
	}
}
