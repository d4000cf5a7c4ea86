package rules

import "torchtpu-go/internal/hlo"

// blocks divides one dimension of an array into equal stretches, for a loop to visit. The last is moved back to
// end with the array, so that nothing need be padded. It then overlaps the one before, which owns the positions
// that they share.
type blocks struct {
	// total is the size of the dimension, as an Int32 scalar.
	total hlo.Value
	// Blocks begin step apart. Their length is less than that only if one holds everything.
	step, length, count int
}

func blocksOf(x hlo.Value, dim, step int) blocks {
	return blocks{x.Size(dim).Convert(hlo.Int32), step, min(x.Dim(dim), step), (x.Dim(dim) + step - 1) / step}
}

// covering returns the number of blocks that own the positions before end.
func (all blocks) covering(end hlo.Value) hlo.Value { return end.Add(all.step - 1).Div(all.step) }

// each advances a state by every block.
func (all blocks) each(state []hlo.Value, step func(b block, state []hlo.Value) []hlo.Value) []hlo.Value {
	return all.between(all.total.Const(0), all.total, state, step)
}

// between advances a state by the blocks that own the positions from first up to end.
func (all blocks) between(first, end hlo.Value, state []hlo.Value, step func(b block, state []hlo.Value) []hlo.Value) []hlo.Value {
	return hlo.For(first.Div(all.step), all.covering(end), state, func(index hlo.Value, state []hlo.Value) []hlo.Value {
		return step(all.at(index), state)
	})
}

// marked advances a state by the blocks that own any marked position. Each of the marks stands for as many positions
// as unit says. The loop runs over those blocks alone, since XLA would move the work out of a conditional in it.
func (all blocks) marked(marks hlo.Value, unit int, state []hlo.Value, step func(b block, state []hlo.Value) []hlo.Value) []hlo.Value {
	firsts := marks.Builder().Iota(hlo.Int32, []int{all.count, 1}, 0).Mul(all.step)
	meets := marks.Iota(0).Ge(firsts.Div(unit)).And(marks.Iota(0).Le(firsts.Add(all.step - 1).Div(unit)))
	counts := meets.And(marks).Any(1).Convert(hlo.Int32).CumSum(0)
	return hlo.For(counts.Const(0), counts.Amax(0), state, func(i hlo.Value, state []hlo.Value) []hlo.Value {
		return step(all.at(counts.Le(i).Convert(hlo.Int32).Sum(0)), state)
	})
}

func (all blocks) at(index hlo.Value) block {
	owned := index.Mul(all.step)
	return block{all, owned.Min(all.total.Sub(all.step)).Max(0), owned}
}

// block is one of the blocks. With no start, it stands for a whole dimension, outside any loop.
type block struct {
	blocks
	start, firstOwned hlo.Value
}

func wholeOf(x hlo.Value, dim int) block { return block{blocks: blocksOf(x, dim, max(x.Dim(dim), 1))} }

func (b block) isWhole() bool { return !b.start.Exists() }

// of takes the block from a dimension of x. An absent x, or one that broadcasts there, is left as it is.
func (b block) of(x hlo.Value, dim int) hlo.Value {
	if b.isWhole() || !x.Exists() || x.Dim(dim) == 1 {
		return x
	}
	return x.DynamicNarrow(dim, b.start, b.length)
}

// positions returns a vector with the position of each of the block's elements in the whole.
func (b block) positions() hlo.Value {
	positions := b.total.Builder().Iota(hlo.Int32, []int{b.length}, 0)
	if b.isWhole() {
		return positions
	}
	return positions.Add(b.start)
}

// owns returns a vector that is true where the block owns its element.
func (b block) owns() hlo.Value { return b.positions().Ge(b.firstOwned) }

// stored returns x with the positions that the block owns replaced, along a dimension.
func (b block) stored(x hlo.Value, dim int, part hlo.Value) hlo.Value {
	return x.UpdateAlong(dim, b.owns().BroadcastIn(part.Dims(), dim).Select(part, b.of(x, dim)), b.start)
}
