package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// attention holds the operands of the composites "attention" and "attention_backward", in their order.
// Those that a call lacks are left out, and the attributes "has_bias" and "has_dropout" say which.
//
// Tensors are [batch, heads, length, width]. The key and the value may have fewer heads than the query.
type attention struct {
	query, key, value hlo.Value
	// scale is a scalar, and bias broadcasts to the scores.
	scale, bias hlo.Value
	// Dropout drops a weight with the given probability, and multiplies the others by rescale.
	randomKey, probability, rescale hlo.Value
	// The backward composite also takes the output's gradient, and both results of the forward one.
	grad, output, logSums hlo.Value

	isCausal bool
}

func (a *attention) fields() []*hlo.Value {
	all := []*hlo.Value{&a.query, &a.key, &a.value, &a.scale, &a.bias, &a.randomKey, &a.probability, &a.rescale, &a.grad, &a.output, &a.logSums}
	return slices.DeleteFunc(all, func(x *hlo.Value) bool { return !x.Exists() })
}

// composite builds a composite whose body is given the same attention, on its own parameters.
func (a attention) composite(name string, body func(attention) []hlo.Value) []hlo.Value {
	var operands []hlo.Value
	for _, field := range a.fields() {
		operands = append(operands, *field)
	}
	attributes := hlo.Attributes{
		hlo.BoolAttribute("is_causal", a.isCausal), hlo.BoolAttribute("has_bias", a.bias.Exists()), hlo.BoolAttribute("has_dropout", a.randomKey.Exists()),
	}
	return hlo.Composite(name, attributes, operands, func(params []hlo.Value) []hlo.Value {
		inner := a
		for i, field := range inner.fields() {
			*field = params[i]
		}
		return body(inner)
	})
}

// forward returns the output, and the logarithm of each softmax's denominator.
func (a attention) forward() (output, logSums hlo.Value) {
	results := a.composite("attention", attention.forwardBody)
	return results[0], results[1]
}

// backward returns the gradients of the query, the key and the value, and then that of the bias if it is
// wanted. The composite has that fourth result only then.
func (a attention) backward(wantsBias bool) []hlo.Value {
	return a.composite("attention_backward", func(a attention) []hlo.Value {
		gradients, toScores := a.backwardBody()
		if wantsBias {
			return append(gradients, sumToShape(toScores, a.bias.Dims()).Convert(a.bias.DType()))
		}
		return gradients
	})
}

// scores is [batch, key heads, group, queries, keys], scaled and masked.
func (a attention) scores() hlo.Value {
	scores := a.overWidth(a.split(a.query), a.key).Mul(a.scale)
	if a.bias.Exists() {
		scores = scores.Add(a.split(a.bias.Convert(scores.DType()).BroadcastTo(hlo.With(a.query.Dims(), 3, a.key.Dim(2)))))
	}
	if a.isCausal {
		scores = scores.Iota(4).Le(scores.Iota(3)).Select(scores, scores.Builder().Lowest(scores.DType()))
	}
	return scores
}

func (a attention) forwardBody() []hlo.Value {
	scores := a.scores()
	// A row that is masked out entirely gives zeros, as on the CPU.
	top := scores.Amax(4)
	top = top.IsFinite().Select(top, 0)
	powers := scores.Sub(top.Unsqueeze(4)).Exp()
	total := powers.Sum(4)
	total = total.Eq(0).Select(1, total)
	output := a.overKeys(a.dropped(powers), a.value).Div(total.Unsqueeze(4))
	return []hlo.Value{a.merged(a.narrowed(output)), a.merged(top.Add(total.Log()))}
}

func (a attention) backwardBody() (gradients []hlo.Value, toScores hlo.Value) {
	grad := a.split(a.grad)
	weights := a.scores().Sub(a.split(a.logSums).Unsqueeze(4)).Exp()
	toWeights := a.dropped(a.overWidth(grad, a.value))
	// These two are equal but for rounding. The first is shorter, and the CPU takes the second with dropout.
	expected := aten.Widened(grad).Mul(aten.Widened(a.split(a.output))).Sum(4)
	if a.randomKey.Exists() {
		// The logarithm of a large sum is coarse, and the second needs weights that add up to one.
		total := weights.Sum(4)
		weights = weights.Div(total.Eq(0).Select(1, total).Unsqueeze(4))
		expected = weights.Mul(toWeights).Sum(4)
	}
	toScores = weights.Mul(toWeights.Sub(expected.Unsqueeze(4)))
	return []hlo.Value{
		a.narrowed(a.merged(a.overKeys(toScores, a.key).Mul(a.scale))),
		a.narrowed(a.overQueries(toScores, a.split(a.query)).Mul(a.scale)),
		a.narrowed(a.overQueries(a.dropped(weights), grad)),
	}, a.merged(toScores)
}

func (a attention) narrowed(x hlo.Value) hlo.Value { return x.Convert(a.query.DType()) }

// split divides the heads of x into [key heads, group], and merged undoes that.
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

func (a attention) dropped(weights hlo.Value) hlo.Value {
	if !a.randomKey.Exists() {
		return weights
	}
	dropped, _ := dropWith(weights, a.randomKey, a.probability, a.rescale)
	return dropped
}

// sumToShape undoes a broadcast from dims.
func sumToShape(x hlo.Value, dims []int) hlo.Value {
	lead := x.Rank() - len(dims)
	summed := slices.DeleteFunc(x.AllDims(), func(d int) bool { return d >= lead && dims[d-lead] != 1 })
	return x.Sum(summed...).Reshape(dims...)
}
