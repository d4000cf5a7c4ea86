package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// One direction of a recurrent layer is a loop over time, forward and backward. The caller has multiplied the whole input by its weights, and
// the gradients of the other weights are single matmuls after the loop. Arrays are [time, batch, features].
//
// A sequence that has ended, or has yet to begin, keeps its state. So each step's previous state is the neighbouring step's result.
func init() {
	aten.RegisterOwn("torchtpu::recur", func(c *aten.Call) []hlo.Value {
		r, gates := directionOf(c), c.Tensor("gates")
		record := func(x hlo.Value, width int) hlo.Value { return c.Zeros(x.DType(), gates.Dim(0), gates.Dim(1), width) }
		wide := aten.Widened(r.hidden)
		state := []hlo.Value{r.hidden, r.cell, record(r.hidden, r.hidden.Dim(1)), record(wide, r.cell.Dim(1)), record(wide, r.savedWidth())}
		state = r.loop(gates, r.isReversed, state, func(t hlo.Value, s []hlo.Value) []hlo.Value {
			hidden, cell, saved := r.advance(aten.Widened(stepAt(gates, t)), s[0], s[1])
			hidden, cell = r.whileRunning(t, hidden.Convert(s[0].DType()), s[0]), r.whileRunning(t, cell, s[1])
			return []hlo.Value{hidden, cell, withStep(s[2], t, hidden), withStep(s[3], t, cell), withStep(s[4], t, saved)}
		})
		return []hlo.Value{state[2], state[0], state[1].Convert(r.hidden.DType()), state[3], state[4]}
	}).Heavy()

	aten.RegisterOwn("torchtpu::recur_backward", func(c *aten.Call) []hlo.Value {
		r, outputs, cells, saved := directionOf(c), c.Tensor("outputs"), c.Tensor("cells"), c.Tensor("saved")
		dtype, toOutputs := outputs.DType(), c.Tensor("grad_outputs")
		previous, previousCells := r.before(outputs, r.hidden), r.before(cells, r.cell)
		record := func(width int, isNeeded bool) hlo.Value {
			if !isNeeded {
				width = 0
			}
			return c.Zeros(dtype, outputs.Dim(0), outputs.Dim(1), width)
		}
		// Only in a GRU do the two sides of the gates have different gradients.
		state := []hlo.Value{
			aten.Widened(c.Tensor("grad_hidden")), aten.Widened(c.Tensor("grad_cell")), record(r.weight.Dim(0), true),
			record(r.weight.Dim(0), r.kind == "gru"), record(outputs.Dim(2), r.projection.Exists()),
		}
		state = r.loop(outputs, !r.isReversed, state, func(t hlo.Value, s []hlo.Value) []hlo.Value {
			toOutput := s[0].Add(aten.Widened(stepAt(toOutputs, t)))
			toResult := r.whileRunning(t, toOutput, toOutput.Full(0)).Convert(dtype)
			toHidden, toCell, toKept := toOutput, s[1], hlo.Value{}
			if r.projection.Exists() {
				toHidden = toResult.MatMul(r.projection)
			}
			var toInputSide, toHiddenSide hlo.Value
			switch r.kind {
			case "lstm":
				toInputSide, toCell = lstmCellBackward(toHidden, toCell, stepAt(previousCells, t), stepAt(cells, t), stepAt(saved, t))
			case "gru":
				toInputSide, toHiddenSide, toKept = gruCellBackward(toHidden, stepAt(saved, t))
			case "rnn_tanh":
				toInputSide = throughTanh(toHidden, aten.Widened(stepAt(outputs, t)))
			default:
				toInputSide = stepAt(outputs, t).Le(0).Select(0, toHidden)
			}
			stored := func(x hlo.Value) hlo.Value { return r.whileRunning(t, x, x.Full(0)).Convert(dtype) }
			toRecurrent := stored(toInputSide)
			s[2] = withStep(s[2], t, toRecurrent)
			if toHiddenSide.Exists() {
				toRecurrent = stored(toHiddenSide)
			}
			toPrevious := toRecurrent.MatMul(r.weight)
			if toKept.Exists() {
				toPrevious = toPrevious.Add(toKept)
			}
			return []hlo.Value{r.whileRunning(t, toPrevious, toOutput), r.whileRunning(t, toCell, s[1]), s[2], withStep(s[3], t, toRecurrent), withStep(s[4], t, toResult)}
		})
		toRecurrent, overSteps := state[2], hlo.Contraction{Left: []int{0, 1}, Right: []int{0, 1}}
		if r.kind == "gru" {
			toRecurrent = state[3]
		}
		results := []hlo.Value{state[2], state[0], state[1], toRecurrent.Dot(previous, overSteps), {}, {}}
		if r.bias.Exists() {
			results[4] = aten.Widened(toRecurrent).Sum(0, 1)
		}
		if r.projection.Exists() {
			results[5] = state[4].Dot(columnBlocks(saved, 4)[3].Mul(cells.Tanh()).Convert(dtype), overSteps)
		}
		for i, x := range results {
			if x.Exists() {
				results[i] = x.Convert(dtype)
			}
		}
		return results
	}).Heavy()
}

// direction holds what both passes take. The cell has no columns except in an LSTM, and the last three values may be absent.
type direction struct {
	kind                      string
	isReversed                bool
	hidden, cell, weight      hlo.Value
	bias, projection, lengths hlo.Value
}

func directionOf(c *aten.Call) direction {
	return direction{
		c.String("kind"), c.Bool("reverse"), c.Tensor("hidden"), aten.Widened(c.Tensor("cell")), c.Tensor("weight"),
		c.Optional("bias"), c.Optional("projection"), c.Optional("lengths"),
	}
}

// savedWidth is that of what a step keeps for its backward pass, beside its results.
func (r direction) savedWidth() int {
	return map[string]int{"lstm": 4 * r.cell.Dim(1), "gru": 5 * r.hidden.Dim(1)}[r.kind]
}

func (r direction) advance(gates, hidden, cell hlo.Value) (_, _, saved hlo.Value) {
	transposed := hlo.Contraction{Left: []int{1}, Right: []int{1}}
	recurrent := hidden.Dot(r.weight, transposed)
	if r.bias.Exists() {
		recurrent = recurrent.Add(aten.Widened(r.bias))
	}
	switch r.kind {
	case "lstm":
		if hidden, cell, saved = lstmCell(gates.Add(recurrent), cell); r.projection.Exists() {
			hidden = hidden.Convert(r.projection.DType()).Dot(r.projection, transposed)
		}
	case "gru":
		hidden, saved = gruCell(gates, recurrent, aten.Widened(hidden))
	case "rnn_tanh":
		hidden = gates.Add(recurrent).Tanh()
	default:
		hidden = gates.Add(recurrent).Max(0)
	}
	return hidden, cell, saved
}

// loop visits each time of an array. Its count is a size, so one padded program serves every length of a bucket.
func (direction) loop(over hlo.Value, isReversed bool, state []hlo.Value, step func(t hlo.Value, state []hlo.Value) []hlo.Value) []hlo.Value {
	count := over.Size(0).Convert(hlo.Int32)
	return hlo.For(count.Const(0), count, state, func(t hlo.Value, s []hlo.Value) []hlo.Value {
		if isReversed {
			t = t.Neg().Add(count).Sub(1)
		}
		return step(t, s)
	})
}

// whileRunning takes the rows of x whose sequences have a step at a time, and the other rows of otherwise.
func (r direction) whileRunning(t, x, otherwise hlo.Value) hlo.Value {
	if !r.lengths.Exists() {
		return x
	}
	return asColumn(t.Lt(r.lengths.Convert(hlo.Int32))).Select(x, otherwise)
}

// before returns the state that each step began with.
func (r direction) before(results, first hlo.Value) hlo.Value {
	if r.isReversed {
		return hlo.Concat(0, results.Narrow(0, 1, results.Dim(0)-1), first.Unsqueeze(0))
	}
	return hlo.Concat(0, first.Unsqueeze(0), results.Narrow(0, 0, results.Dim(0)-1))
}

func stepAt(steps, t hlo.Value) hlo.Value { return steps.DynamicNarrow(0, t, 1).Squeeze(0) }

// withStep writes one step into an array of all. An empty array stands for what need not be kept.
func withStep(steps, t, x hlo.Value) hlo.Value {
	if steps.IsEmpty() {
		return steps
	}
	return steps.UpdateAlong(0, x.Reshape(slices.Concat([]int{1}, x.Dims())...), t)
}
