package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The scores of a long sequence would not fit in memory. So its attention visits them one tile at a time. The
// forward pass keeps a running softmax for each query, and the backward pass computes each tile's scores again
// (Rabe and Staats, 2021; Dao and others, 2022).

const (
	// On the CPU backend, one pass over all the scores is faster up to this many for each head.
	maxDirectScores = 1 << 20
	// These two bound memory, and are not tuned: the scores of all heads in one pass, and those in a tile of the larger size.
	maxScoresAtOnce, maxTileScores = 1 << 28, 1 << 22
	largeBlock, smallBlock         = 256, 128
)

// isLong takes the sizes of the scores.
func isLong(scores []int) bool {
	each := scores[2] * scores[3]
	return each > maxDirectScores || each > smallBlock*smallBlock && hlo.Product(scores) > maxScoresAtOnce
}

// blockFor returns the side of a tile, which spans the batch and the heads of a query of the given sizes.
func blockFor(query []int) int {
	if query[0]*query[1]*largeBlock*largeBlock > maxTileScores {
		return smallBlock
	}
	return largeBlock
}

func (a attention) isLong() bool { return isLong(hlo.With(a.query.Dims(), 3, a.key.Dim(2))) }
func (a attention) block() int   { return blockFor(a.query.Dims()) }

// eachRow advances a state by each block of queries, with all the keys.
func (a attention) eachRow(state []hlo.Value, step func(row tile, state []hlo.Value) []hlo.Value) []hlo.Value {
	whole := a.whole()
	return blocksOf(a.query, 2, a.block()).each(state, func(queries block, state []hlo.Value) []hlo.Value {
		return step(whole.withQueries(queries), state)
	})
}

// eachTile advances a state by each block of keys, but for those that none of the row's queries can see.
func (t tile) eachTile(state []hlo.Value, step func(t tile, state []hlo.Value) []hlo.Value) []hlo.Value {
	columns := blocksOf(t.key, 2, t.block())
	visit := func(keys block, state []hlo.Value) []hlo.Value { return step(t.withKeys(keys), state) }
	first, end := columns.total.Const(0), columns.total
	switch {
	case t.flex != nil:
		return columns.marked(t.flex.listedFor(t.queries, t.block()), t.flex.blockSizes[1], state, visit)
	case t.first.Exists():
		seesAny := t.first.Lt(t.end)
		first, end = seesAny.Select(t.first, end).Amin(0), seesAny.Select(t.end, 0).Amax(0)
	case t.isCausal:
		end = end.Min(t.queries.start.Add(t.block()))
	case t.bias.Exists() && t.bias.Dim(3) > 1:
		return columns.marked(t.bias.Ne(math.Inf(-1)).Any(0, 1, 2), 1, state, visit)
	}
	return columns.between(first, end, state, visit)
}

func (a attention) forwardInBlocks() []hlo.Value {
	b, wide, rows := a.query.Builder(), aten.OpMathType(a.query.DType()), a.query.Dims()[:3]
	results := []hlo.Value{b.Zeros(a.query.DType(), hlo.With(a.query.Dims(), 3, a.value.Dim(3))...), b.Zeros(wide, rows...), b.Zeros(wide, rows...)}
	if a.flex != nil {
		results = append(results, slices.Repeat([]hlo.Value{b.Zeros(hlo.Bool)}, a.flex.Checks())...)
	}
	return a.eachRow(results, func(row tile, results []hlo.Value) []hlo.Value {
		total := a.split(b.Zeros(wide, row.query.Dims()[:3]...))
		mixed := b.Zeros(wide, append(slices.Clip(total.Dims()), a.value.Dim(3))...)
		s := row.eachTile(append([]hlo.Value{total.Full(math.Inf(-1)), total, mixed}, results[3:]...), tile.accumulated)
		for i, part := range a.normalised(s[0], s[1], s[2]) {
			s[i] = row.queries.stored(results[i], 2, part)
		}
		return s
	})
}

// accumulated adds a tile to the greatest score of each query, and to its sums of powers and of values. Both
// sums are relative to that score, so they shrink when it grows. The rest of the state holds failures.
func (t tile) accumulated(state []hlo.Value) []hlo.Value {
	earlierTop, total, mixed, s := state[0], state[1], state[2], t.scored()
	top := earlierTop.Max(s.scores.Amax(4))
	shift := shiftFor(top)
	powers, decay := s.scores.Sub(shift.Unsqueeze(4)).Exp(), earlierTop.Sub(shift).Exp()
	state[0], state[1] = top, total.Mul(decay).Add(powers.Sum(4))
	state[2] = mixed.Mul(decay.Unsqueeze(4)).Add(t.overVisible(s, t.overKeys, t.dropped(powers), t.value))
	for i, failed := range s.failures {
		state[3+i] = state[3+i].Or(failed)
	}
	return state
}

func (a attention) backwardInBlocks(wantsBias bool) []hlo.Value {
	b, wide := a.query.Builder(), aten.OpMathType(a.query.DType())
	sums := []hlo.Value{b.Zeros(wide, a.query.Dims()...), b.Zeros(wide, a.key.Dims()...), b.Zeros(wide, a.value.Dims()...)}
	if a.flex != nil {
		for _, t := range a.flex.capturedGradients() {
			sums = append(sums, b.Zeros(aten.OpMathType(t.DType), t.Dims...))
		}
	} else if wantsBias {
		sums = append(sums, b.Zeros(wide, a.whole().bias.Dims()...))
	}
	return a.eachRow(sums, func(row tile, sums []hlo.Value) []hlo.Value {
		toQuery, expected := sums[0], row.expectedOfOutput()
		sums[0] = b.Zeros(wide, row.query.Dims()...)
		sums = row.eachTile(sums, func(t tile, sums []hlo.Value) []hlo.Value {
			s := t.scored()
			for i, part := range t.gradients(s, t.weights(s), t.toWeights(), expected, wantsBias) {
				switch {
				case i == 1 || i == 2:
					sums[i] = addedAt(sums[i], part, t.keys)
				case i == 3 && wantsBias:
					sums[i] = addedAt(sums[i], part, t.queries, t.keys)
				default:
					sums[i] = part.AddedTo(sums[i])
				}
			}
			return sums
		})
		sums[0] = row.queries.stored(toQuery, 2, sums[0])
		return sums
	})
}

// addedAt adds a part to sum, where blocks lie along the dimensions from the third on.
func addedAt(sum, part hlo.Value, blocks ...block) hlo.Value {
	starts := slices.Repeat([]hlo.Value{blocks[0].start.Const(0)}, sum.Rank())
	for i, b := range blocks {
		if sum.Dim(2+i) > 1 {
			starts[2+i] = b.start
		}
	}
	return sum.Update(sum.DynamicSlice(starts, part.Dims()).Add(part), starts)
}
