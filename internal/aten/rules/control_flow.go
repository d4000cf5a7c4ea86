package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// These rules serve torch.while_loop, scan and torch.cond. Each calls a traced function, whose first arguments are the op's inputs.
// A loop carries whether each of that function's checks has failed, and a while loop ends once one has.
func init() {
	asTheyAre := func(aten.Args) map[string][]int { return nil }

	// The function returns the next inputs, and then whether to go on.
	aten.RegisterOwn("torchtpu::while_loop", func(c *aten.Call) []hlo.Value {
		f, inputs := c.Callee(), c.Tensors("inputs")
		count := len(inputs)
		state := hlo.DoWhile(c.Tensor("condition"), slices.Concat(inputs, noFailures(c, f)), func(s []hlo.Value) (hlo.Value, []hlo.Value) {
			results, failures := f.ApplyTo("inputs", s[:count])
			goesOn := results[count]
			for _, failure := range failures {
				goesOn = goesOn.And(failure.Not())
			}
			return goesOn, slices.Concat(results[:count], failures)
		})
		f.Fail(state[count:])
		return state[:count]
	}).Calling(asTheyAre)

	// The inputs are the carry, and a placeholder for one step of each sequence. The function returns the next carry, and then
	// one step of each result.
	aten.RegisterOwn("torchtpu::scan", func(c *aten.Call) []hlo.Value {
		f, sequences := c.Callee(), c.Tensors("sequences")
		carried, count := len(c.Views("inputs"))-len(sequences), sequences[0].Size(0).Convert(hlo.Int32)
		var state []hlo.Value
		for i, t := range f.Results() {
			if i < carried {
				state = append(state, c.Item("inputs", i))
			} else {
				state = append(state, c.Zeros(t.DType, slices.Concat(sequences[0].Dims()[:1], t.Dims)...))
			}
		}
		outputs := len(state)
		state = hlo.For(count.Const(0), count, append(state, noFailures(c, f)...), func(t hlo.Value, s []hlo.Value) []hlo.Value {
			inputs := slices.Clone(s[:carried])
			for _, sequence := range sequences {
				inputs = append(inputs, stepAt(sequence, t))
			}
			results, failures := f.ApplyTo("inputs", inputs)
			for i := carried; i < outputs; i++ {
				results[i] = withStep(s[i], t, results[i])
			}
			for i, failure := range failures {
				results = append(results, failure.Or(s[outputs+i]))
			}
			return results
		})
		f.Fail(state[outputs:])
		return state[:outputs]
	}).Calling(asTheyAre)

	// It gives the function's results if the condition holds, and else those in otherwise, or zeros if that is empty.
	aten.RegisterOwn("torchtpu::branch", func(c *aten.Call) []hlo.Value {
		f, state := c.Callee(), c.Tensors("otherwise")
		for _, t := range f.Results()[len(state):] {
			state = append(state, c.Zeros(t.DType, t.Dims...))
		}
		inputs, count := c.Tensors("inputs"), len(state)
		trips := c.Tensor("condition").Select(c.Builder.Int(hlo.Int32, 1), 0)
		state = hlo.For(trips.Const(0), trips, append(state, noFailures(c, f)...), func(index hlo.Value, _ []hlo.Value) []hlo.Value {
			// XLA would move work that does not depend on the counter out of the loop, and so do it always.
			results, failures := f.ApplyTo("inputs", hlo.Barrier(slices.Concat([]hlo.Value{index}, inputs)...)[1:])
			return append(results, failures...)
		})
		f.Fail(state[count:])
		return state[:count]
	}).Calling(asTheyAre)
}

func noFailures(c *aten.Call, f *aten.Callee) []hlo.Value {
	return slices.Repeat([]hlo.Value{c.Zeros(hlo.Bool)}, f.Checks())
}
