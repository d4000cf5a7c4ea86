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
		gates := columnBlocks(biasedGates(c, "input", cell, 4).Add(biasedGates(c, "hidden", cell, 4)), 4)
		input, forget, candidate, output := gates[0].Logistic(), gates[1].Logistic(), gates[2].Tanh(), gates[3].Logistic()
		cell = forget.Mul(cell).Add(input.Mul(candidate))
		return allNarrowed(c, output.Mul(cell.Tanh()), cell, hlo.Concat(1, input, forget, candidate, output))
	})
	aten.RegisterN("_thnn_fused_lstm_cell_backward_impl", func(c *aten.Call) []hlo.Value {
		if !c.Has("grad_hy") && !c.Has("grad_cy") {
			return make([]hlo.Value, 3)
		}
		gates, squashed := columnBlocks(c.RealOpMath("workspace"), 4), c.RealOpMath("cy").Tanh()
		input, forget, candidate, output := gates[0], gates[1], gates[2], gates[3]
		gradient := func(name string) hlo.Value {
			if c.Has(name) {
				return c.RealOpMath(name)
			}
			return squashed.Full(0)
		}
		toHidden := gradient("grad_hy")
		toCell := throughTanh(toHidden.Mul(output), squashed).Add(gradient("grad_cy"))
		toGates := hlo.Concat(1,
			throughLogistic(toCell.Mul(candidate), input), throughLogistic(toCell.Mul(c.RealOpMath("cx")), forget),
			throughTanh(toCell.Mul(input), candidate), throughLogistic(toHidden.Mul(squashed), output))
		return allNarrowed(c, toGates, toCell.Mul(forget), gateBiasGradient(c, toGates))
	})

	aten.RegisterN("_thnn_fused_gru_cell", func(c *aten.Call) []hlo.Value {
		hidden := c.RealOpMath("hx")
		x, h := columnBlocks(biasedGates(c, "input", hidden, 3), 3), columnBlocks(biasedGates(c, "hidden", hidden, 3), 3)
		reset, update := x[0].Add(h[0]).Logistic(), x[1].Add(h[1]).Logistic()
		candidate := x[2].Add(reset.Mul(h[2])).Tanh()
		return allNarrowed(c, candidate.Add(update.Mul(hidden.Sub(candidate))), hlo.Concat(1, reset, update, candidate, hidden, h[2]))
	})
	aten.RegisterN("_thnn_fused_gru_cell_backward", func(c *aten.Call) []hlo.Value {
		grad, saved := c.RealOpMath("grad_hy"), columnBlocks(c.RealOpMath("workspace"), 5)
		reset, update, candidate, hidden, recurrent := saved[0], saved[1], saved[2], saved[3], saved[4]
		toCandidate := throughTanh(grad.Mul(update.Neg().Add(1)), candidate)
		toReset, toUpdate := throughLogistic(toCandidate.Mul(recurrent), reset), throughLogistic(grad.Mul(hidden.Sub(candidate)), update)
		toInput, toHidden := hlo.Concat(1, toReset, toUpdate, toCandidate), hlo.Concat(1, toReset, toUpdate, toCandidate.Mul(reset))
		return allNarrowed(c, toInput, toHidden, grad.Mul(update), gateBiasGradient(c, toInput), gateBiasGradient(c, toHidden))
	})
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
