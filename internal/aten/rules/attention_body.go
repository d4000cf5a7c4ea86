package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// attention holds the operands of the composites "attention" and "attention_backward", in their order.
// Those that a call lacks are left out, and the composite's attributes say which.
//
// Tensors are [batch, heads, length, width]. The key and the value may have fewer heads than the query.
type attention struct {
	query, key, value hlo.Value
	// scale is a scalar, and bias broadcasts to the scores.
	scale, bias hlo.Value
	// Dropout drops a weight with the given probability, and multiplies the others by rescale.
	randomKey, probability, rescale hlo.Value
	// These Int32 vectors bound the keys that each query sees. The key at end is the first that it does not.
	first, end hlo.Value
	// The backward composite also takes the output's gradient, two results of the forward one, and perhaps
	// the gradient of the second.
	grad, output, logSums, toLogSums hlo.Value

	isCausal bool
	// hasDocuments says that first and end keep samples apart. isCareful marks the pass in which no hidden pair counts.
	hasDocuments, isCareful bool
	// An attention with the user's functions in it is no composite, since no target has a kernel for it.
	flex *flex
}

func (a *attention) operands() []*hlo.Value {
	all := []*hlo.Value{
		&a.query, &a.key, &a.value, &a.scale, &a.bias, &a.randomKey, &a.probability, &a.rescale, &a.first, &a.end,
		&a.grad, &a.output, &a.logSums, &a.toLogSums,
	}
	return slices.DeleteFunc(all, func(x *hlo.Value) bool { return !x.Exists() })
}

// composite builds a composite whose body is given the same attention, on its own parameters.
func (a attention) composite(name string, body func(attention) []hlo.Value) []hlo.Value {
	if a.flex != nil {
		return body(a)
	}
	attributes := append(a.query.PrecisionAttributes(), hlo.BoolAttribute("is_long", a.isLong()),
		hlo.BoolAttribute("is_causal", a.isCausal), hlo.BoolAttribute("has_bias", a.bias.Exists()),
		hlo.BoolAttribute("has_dropout", a.randomKey.Exists()), hlo.BoolAttribute("has_bounds", a.first.Exists()),
		hlo.BoolAttribute("has_log_sums_gradient", a.toLogSums.Exists()), hlo.BoolAttribute("has_documents", a.hasDocuments),
	)
	var operands []hlo.Value
	for _, operand := range a.operands() {
		operands = append(operands, *operand)
	}
	return hlo.Composite(name, attributes, operands, func(params []hlo.Value) []hlo.Value {
		for i, operand := range a.operands() {
			*operand = params[i]
		}
		return body(a)
	})
}

// attended holds the results of a forward pass.
type attended struct {
	// For each query, logSums has the logarithm of its softmax's denominator, and top its greatest score. A query
	// that sees no key has zeros in the first two, as on the CPU.
	output, logSums, top hlo.Value
	// failures belongs to the checks of flex attention's functions.
	failures []hlo.Value
}

// trueLogSums is logSums with minus infinity for a query that sees no key, and finiteLogSums undoes that.
func (r attended) trueLogSums() hlo.Value { return r.top.Eq(math.Inf(-1)).Select(r.top, r.logSums) }

func finiteLogSums(x hlo.Value) hlo.Value { return x.Eq(math.Inf(-1)).Select(0, x) }

func (a attention) forward() attended {
	body := attention.forwardAtOnce
	if a.isLong() {
		body = attention.forwardInBlocks
	}
	results := a.composite(hlo.AttentionName, func(a attention) []hlo.Value { return a.isolating(body) })
	return attended{results[0], results[1], results[2], results[3:]}
}

// backward returns the gradients of the query, the key and the value. That of the bias follows if it is wanted,
// and so do those of the tensors that flex attention's functions capture.
func (a attention) backward(wantsBias bool) []hlo.Value {
	body := attention.backwardAtOnce
	if a.isLong() {
		body = attention.backwardInBlocks
	}
	return a.composite(hlo.AttentionBackwardName, func(a attention) []hlo.Value {
		sums := a.isolating(func(a attention) []hlo.Value { return body(a, wantsBias) })
		sums[0], sums[1], sums[2] = a.narrowed(sums[0].Mul(a.scale)), a.narrowed(sums[1].Mul(a.scale)), a.narrowed(sums[2])
		if wantsBias {
			sums[3] = sums[3].Reshape(a.bias.Dims()...).Convert(a.bias.DType())
		}
		return sums
	})
}

func (a attention) forwardAtOnce() []hlo.Value {
	t := a.whole()
	s := t.scored()
	top := s.scores.Amax(4)
	powers := s.scores.Sub(shiftFor(top).Unsqueeze(4)).Exp()
	return append(a.normalised(top, powers.Sum(4), t.overVisible(s, t.overKeys, t.dropped(powers), a.value)), s.failures...)
}

// shiftFor returns what is subtracted from a row's scores, given the greatest of them.
func shiftFor(top hlo.Value) hlo.Value { return top.IsFinite().Select(top, 0) }

// normalised divides the mixed values by their weights' total, and returns the first three fields of attended.
func (a attention) normalised(top, total, mixed hlo.Value) []hlo.Value {
	total = total.Eq(0).Select(1, total)
	return []hlo.Value{a.merged(a.narrowed(mixed.Div(total.Unsqueeze(4)))), a.merged(shiftFor(top).Add(total.Log())), a.merged(top)}
}

func (a attention) backwardAtOnce(wantsBias bool) []hlo.Value {
	t := a.whole()
	s := t.scored()
	weights, toWeights := t.weights(s), t.toWeights()
	// These two are equal but for rounding. The first is shorter, and the CPU takes the second with dropout.
	expected := a.expectedOfOutput()
	if a.randomKey.Exists() {
		// The logarithm of a large sum is coarse, and the second needs weights that add up to one.
		total := weights.Sum(4)
		weights = weights.Div(total.Eq(0).Select(1, total).Unsqueeze(4))
		expected = weights.Mul(toWeights).Sum(4)
	}
	return t.gradients(s, weights, toWeights, expected, wantsBias)
}

// expectedOfOutput returns the mean of the weights' gradients in each row, under those weights.
func (a attention) expectedOfOutput() hlo.Value {
	return aten.Widened(a.split(a.grad)).Mul(aten.Widened(a.split(a.output))).Sum(4)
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

// sumToShape undoes a broadcast from dims.
func sumToShape(x hlo.Value, dims []int) hlo.Value {
	lead := x.Rank() - len(dims)
	summed := slices.DeleteFunc(x.AllDims(), func(d int) bool { return d >= lead && dims[d-lead] != 1 })
	return x.Sum(summed...).Reshape(dims...)
}
