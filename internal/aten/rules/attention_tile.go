package rules

import (
	"math"

	"torchtpu-go/internal/hlo"
)

// tile is the attention of a block of queries to a block of keys. Its operands are narrowed to those blocks.
// A short attention is a single tile.
type tile struct {
	attention
	queries, keys block
	// counters is the dtype that numbers the scores of the whole attention.
	counters hlo.DType
}

func (a attention) whole() tile {
	if a.bias.Exists() {
		a.bias = a.bias.Unsqueeze(hlo.Range(0, 4-a.bias.Rank())...)
	}
	return tile{a, wholeOf(a.query, 2), wholeOf(a.key, 2), positionType(hlo.With(a.query.Dims(), 3, a.key.Dim(2)))}
}

func (t tile) withQueries(b block) tile {
	for _, x := range []*hlo.Value{&t.query, &t.bias, &t.grad, &t.output, &t.logSums, &t.toLogSums} {
		*x = b.of(*x, 2)
	}
	t.queries, t.first, t.end = b, b.of(t.first, 0), b.of(t.end, 0)
	return t
}

func (t tile) withKeys(b block) tile {
	t.keys, t.key, t.value, t.bias = b, b.of(t.key, 2), b.of(t.value, 2), b.of(t.bias, 3)
	return t
}

// scored holds a tile's scores, as [batch, key heads, group, queries, keys].
type scored struct {
	// scores is minus infinity wherever visible is false. That is absent if all are visible.
	scores, visible hlo.Value
	// These belong to flex attention: the scores that its functions were given, and the outcome of their checks.
	unmodified hlo.Value
	failures   []hlo.Value
}

func (t tile) scored() scored {
	s := scored{scores: t.overWidth(t.split(t.query), t.key).Mul(t.scale)}
	if t.bias.Exists() {
		s.scores = s.scores.Add(t.split(t.bias.Convert(s.scores.DType()).BroadcastTo(hlo.With(t.query.Dims(), 3, t.key.Dim(2)))))
	}
	if t.flex != nil {
		s = t.modified(s.scores)
	}
	limit := func(condition hlo.Value) {
		if s.visible.Exists() {
			condition = condition.And(s.visible)
		}
		s.visible = condition
	}
	if t.flex != nil && t.isCareful {
		limit(t.hiddenByModifier(s.unmodified).Not())
	}
	rows, columns := t.queries.positions().Unsqueeze(1), t.keys.positions()
	if !t.keys.isWhole() {
		limit(t.queries.owns().Unsqueeze(1).And(t.keys.owns()))
	}
	if t.isCausal {
		limit(columns.Le(rows))
	}
	if t.first.Exists() {
		limit(columns.Ge(t.first.Unsqueeze(1)).And(columns.Lt(t.end.Unsqueeze(1))))
	}
	if s.visible.Exists() {
		s.scores = s.visible.Select(s.scores, math.Inf(-1))
	}
	return s
}

// dropped drops by each weight's position in the whole attention, so the mask does not depend on the tiles.
func (t tile) dropped(weights hlo.Value) hlo.Value {
	if !t.randomKey.Exists() {
		return weights
	}
	positions := weights.Builder().Positions(t.counters, weights.Dims()[:3])
	for _, b := range []block{t.queries, t.keys} {
		positions = positions.Mul(b.total.Convert(t.counters)).Unsqueeze(positions.Rank()).Add(b.positions().Convert(t.counters))
	}
	return weights.Mul(keptAt(t.randomKey, positions, t.probability).Convert(weights.DType())).Mul(t.rescale)
}

// weights computes the softmax again, in a backward pass.
func (t tile) weights(s scored) hlo.Value { return s.scores.Sub(t.split(t.logSums).Unsqueeze(4)).Exp() }

func (t tile) toWeights() hlo.Value { return t.dropped(t.overWidth(t.split(t.grad), t.value)) }

// gradients returns the tile's share of each result of attention.backward, before those are scaled and rounded.
func (t tile) gradients(s scored, weights, toWeights, expected hlo.Value, wantsBias bool) []hlo.Value {
	if t.toLogSums.Exists() {
		expected = expected.Sub(t.split(t.toLogSums))
	}
	toScores, others := weights.Mul(toWeights.Sub(expected.Unsqueeze(4))), []hlo.Value(nil)
	if t.flex != nil {
		toScores, others = t.throughModifier(s, toScores)
	} else if wantsBias {
		others = []hlo.Value{sumToShape(t.merged(toScores), t.bias.Dims())}
	}
	return append([]hlo.Value{
		t.merged(t.overVisible(s, t.overKeys, toScores, t.key)),
		t.overVisible(s, t.overQueries, toScores, t.split(t.query)),
		t.overVisible(s, t.overQueries, t.dropped(weights), t.split(t.grad)),
	}, others...)
}
