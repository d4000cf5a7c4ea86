package rules

import (
	"math"

	"torchtpu-go/internal/hlo"
)

// Packed and flex attention put several samples in one sequence, and give the pairs between them a weight of zero.
// But zero times an infinity or a NaN is NaN, so a matmul would carry one sample's overflow into the others. Keeping
// hidden pairs out of the sums takes three times the matmuls. Such a leak always shows as a NaN in a result, though, so the
// plain pass runs first, and the careful one only after a NaN. Finite inputs pay for one look at the results.

// isolating returns the results of a pass, in which a pair that is hidden counts for nothing, whatever it holds.
func (a attention) isolating(pass func(attention) []hlo.Value) []hlo.Value {
	results := pass(a)
	if !a.hasDocuments && a.flex == nil {
		return results
	}
	hasNaN := a.query.Builder().Zeros(hlo.Bool)
	// A forward pass has statistics and failures after its output, and nothing leaks into those.
	exposed := results[:1]
	if a.grad.Exists() {
		exposed = results
	}
	for _, x := range exposed {
		hasNaN = hasNaN.Or(x.IsNaN().Any(x.AllDims()...))
	}
	return hlo.Rarely(hasNaN, results, func(isRunning hlo.Value) []hlo.Value {
		a.isCareful, a.query = true, isRunning.Select(a.query, 0)
		if a.grad.Exists() {
			// A softmax with an infinite score is NaN throughout its row.
			a.grad, a.logSums = isRunning.Select(a.grad, 0), a.logSums.IsFinite().Select(a.logSums, math.NaN())
		}
		return pass(a)
	})
}

// overVisible sums the products of x, which has an element for each score, with the rows of y. product is overKeys
// or overQueries.
func (t tile) overVisible(s scored, product func(x, y hlo.Value) hlo.Value, x, y hlo.Value) hlo.Value {
	if !t.isCareful {
		return product(x, y)
	}
	visible, isFinite := s.visible.BroadcastTo(x.Dims()), y.IsFinite()
	x = visible.Select(x, 0)
	sum := product(x, isFinite.Select(y, 0))
	// The terms that were left out add up to NaN if they have both signs, as a NaN is taken to, and else to an infinity.
	last, width := y.Rank()-1, y.Dim(y.Rank()-1)
	marks := hlo.Concat(last, y.Le(0).Or(isFinite).Not(), y.Ge(0).Or(isFinite).Not())
	isMet := product(visible, marks.Convert(y.DType())).Gt(0)
	hasPlus, hasMinus := isMet.Narrow(isMet.Rank()-1, 0, width), isMet.Narrow(isMet.Rank()-1, width, width)
	infinity := product(x, isFinite.Or(y.IsNaN()).Select(0, y.Sign())).Mul(math.Inf(1))
	return hasPlus.Or(hasMinus).Select(hasPlus.And(hasMinus).Select(math.NaN(), sum.Add(infinity)), sum)
}

// hiddenByModifier is true where flex attention's score_mod gives minus infinity for a finite score. That is how
// a score_mod keeps documents apart.
func (t tile) hiddenByModifier(scores hlo.Value) hlo.Value {
	results, _ := t.flex.Apply(t.calleeInputs(scores.IsFinite().Select(scores, 0)))
	return t.split(results[0].Convert(scores.DType())).Eq(math.Inf(-1))
}
