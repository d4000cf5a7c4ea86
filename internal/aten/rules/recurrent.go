package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// PyTorch multiplies by the weights itself, and hands these cells the gates side by side. A cell's
// last result is a workspace that only its backward op reads.
func init() {
	aten.RegisterN("_thnn_fused_lstm_cell", func(c *aten.Call) []hlo.Value {
		cell := c.RealOpMath("cx")
		hidden, cell, saved := lstmCell(biasedGates(c, "input", cell, 4).Add(biasedGates(c, "hidden", cell, 4)), cell)
		return allNarrowed(c, hidden, cell, saved)
	})
	aten.RegisterN("_thnn_fused_lstm_cell_backward_impl", func(c *aten.Call) []hlo.Value {
		if !c.Has("grad_hy") && !c.Has("grad_cy") {
			return make([]hlo.Value, 3)
		}
		cell := c.RealOpMath("cy")
		gradient := func(name string) hlo.Value {
			if c.Has(name) {
				return c.RealOpMath(name)
			}
			return cell.Full(0)
		}
		toGates, toCell := lstmCellBackward(gradient("grad_hy"), gradient("grad_cy"), c.RealOpMath("cx"), cell, c.RealOpMath("workspace"))
		return allNarrowed(c, toGates, toCell, gateBiasGradient(c, toGates))
	})

	aten.RegisterN("_thnn_fused_gru_cell", func(c *aten.Call) []hlo.Value {
		hidden := c.RealOpMath("hx")
		hidden, saved := gruCell(biasedGates(c, "input", hidden, 3), biasedGates(c, "hidden", hidden, 3), hidden)
		return allNarrowed(c, hidden, saved)
	})
	aten.RegisterN("_thnn_fused_gru_cell_backward", func(c *aten.Call) []hlo.Value {
		toInput, toHidden, toKept := gruCellBackward(c.RealOpMath("grad_hy"), c.RealOpMath("workspace"))
		return allNarrowed(c, toInput, toHidden, toKept, gateBiasGradient(c, toInput), gateBiasGradient(c, toHidden))
	})
}

func lstmCell(sums, cell hlo.Value) (hidden, nextCell, saved hlo.Value) {
	gates := columnBlocks(sums, 4)
	input, forget, candidate, output := gates[0].Logistic(), gates[1].Logistic(), gates[2].Tanh(), gates[3].Logistic()
	cell = forget.Mul(cell).Add(input.Mul(candidate))
	return output.Mul(cell.Tanh()), cell, hlo.Concat(1, input, forget, candidate, output)
}

func lstmCellBackward(toHidden, toCell, previousCell, cell, saved hlo.Value) (toGates, toPreviousCell hlo.Value) {
	gates, squashed := columnBlocks(saved, 4), cell.Tanh()
	input, forget, candidate, output := gates[0], gates[1], gates[2], gates[3]
	toCell = throughTanh(toHidden.Mul(output), squashed).Add(toCell)
	return hlo.Concat(1,
		throughLogistic(toCell.Mul(candidate), input), throughLogistic(toCell.Mul(previousCell), forget),
		throughTanh(toCell.Mul(input), candidate), throughLogistic(toHidden.Mul(squashed), output)), toCell.Mul(forget)
}

func gruCell(inputSide, hiddenSide, hidden hlo.Value) (next, saved hlo.Value) {
	x, h := columnBlocks(inputSide, 3), columnBlocks(hiddenSide, 3)
	reset, update := x[0].Add(h[0]).Logistic(), x[1].Add(h[1]).Logistic()
	candidate := x[2].Add(reset.Mul(h[2])).Tanh()
	return candidate.Add(update.Mul(hidden.Sub(candidate))), hlo.Concat(1, reset, update, candidate, hidden, h[2])
}

// gruCellBackward also returns the gradient of the part of the state that is kept as it was.
func gruCellBackward(grad, saved hlo.Value) (toInputSide, toHiddenSide, toKept hlo.Value) {
	parts := columnBlocks(saved, 5)
	reset, update, candidate, hidden, recurrent := parts[0], parts[1], parts[2], parts[3], parts[4]
	toCandidate := throughTanh(grad.Mul(update.Neg().Add(1)), candidate)
	toReset, toUpdate := throughLogistic(toCandidate.Mul(recurrent), reset), throughLogistic(grad.Mul(hidden.Sub(candidate)), update)
	return hlo.Concat(1, toReset, toUpdate, toCandidate), hlo.Concat(1, toReset, toUpdate, toCandidate.Mul(reset)), grad.Mul(update)
}

// biasedGates returns the "input" or "hidden" side of count gates, each of the state's size.
func biasedGates(c *aten.Call, side string, state hlo.Value, count int) hlo.Value {
	gates := c.RealOpMath(side + "_gates")
	c.Require(state.Rank() == 2 && slices.Equal(gates.Dims(), []int{state.Dim(0), count * state.Dim(1)}), "the gates do not match the state")
	if !c.Has(side + "_bias") {
		return gates
	}
	return gates.Add(c.RealOpMath(side + "_bias").Reshape(gates.Dim(1)))
}

// columnBlocks cuts the last dimension into count equal parts.
func columnBlocks(x hlo.Value, count int) (blocks []hlo.Value) {
	last := x.Rank() - 1
	for i := range count {
		blocks = append(blocks, x.Narrow(last, i*x.Dim(last)/count, x.Dim(last)/count))
	}
	return blocks
}

func throughLogistic(grad, y hlo.Value) hlo.Value { return grad.Mul(y.Neg().Add(1)).Mul(y) }
func throughTanh(grad, y hlo.Value) hlo.Value     { return grad.Mul(y.Square().Neg().Add(1)) }

func gateBiasGradient(c *aten.Call, toGates hlo.Value) hlo.Value {
	if !c.Bool("has_bias") {
		return hlo.Value{}
	}
	return toGates.Sum(0)
}
