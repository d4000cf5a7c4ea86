package graph

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// ref names a value within a program: -1, -2, ... are its inputs, and 1, 2, ... its steps' outputs.
type ref int32

func (r ref) isInput() bool { return r < 0 }
func (r ref) input() int    { return int(-r - 1) }

// Program is kernels and their wiring, with no data. It is immutable once cut.
type Program struct {
	inputs []hlo.Type
	steps  []*Kernel
	// operands lists the operands of every step, in order.
	operands  []ref
	outputs   []ref
	donations []donation
}

type donation struct{ input, output int }

// addSteps wires up the live nodes, and returns the inputs: the given ones, then any others it meets.
func (p *Program) addSteps(nodes []node, inputs []*Value) []*Value {
	for i, input := range inputs {
		input.ref = ref(-i - 1)
	}
	var last ref
	for i := range nodes {
		n := &nodes[i]
		if n.dead {
			continue
		}
		for _, operand := range n.operands {
			if operand.ref == 0 {
				inputs = append(inputs, operand)
				operand.ref = ref(-len(inputs))
			}
			p.operands = append(p.operands, operand.ref)
		}
		for j := range n.outputs {
			last++
			n.outputs[j].ref = last
		}
		p.steps = append(p.steps, n.kernel)
	}
	for _, input := range inputs {
		p.inputs = append(p.inputs, input.Type)
	}
	return inputs
}

// Rules returns the sorted names of the rules behind the program's kernels.
func (p *Program) Rules() []string {
	names := []string{}
	for _, kernel := range p.steps {
		names = append(names, kernel.Rules...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Key is equal for programs that render to the same module. Kernels fix the types of the inputs.
func (p *Program) Key() []byte {
	key := make([]byte, 0, 24*len(p.steps))
	number := func(n int) { key = binary.AppendVarint(key, int64(n)) }
	number(len(p.steps))
	for _, kernel := range p.steps {
		key = append(key, kernel.id[:]...)
	}
	for _, refs := range [][]ref{p.operands, p.outputs} {
		number(len(refs))
		for _, r := range refs {
			number(int(r))
		}
	}
	for _, d := range p.donations {
		number(d.input)
		number(d.output)
	}
	return key
}

// inline builds the steps. number supplies each parameter that is not an operand, in order.
func (p *Program) inline(b *hlo.Builder, inputs []hlo.Value, number func(Role, hlo.Type) hlo.Value) (outputs, failures []hlo.Value) {
	computed := []hlo.Value{{}}
	value := func(r ref) hlo.Value {
		if r.isInput() {
			return inputs[r.input()]
		}
		return computed[r]
	}
	operands := p.operands
	for _, kernel := range p.steps {
		args := make([]hlo.Value, len(kernel.Roles))
		for i, role := range kernel.Roles {
			if role == Operand {
				args[i], operands = value(operands[0]), operands[1:]
			} else {
				args[i] = number(role, kernel.params[i])
			}
		}
		results := b.Inline(kernel.Func, args...)
		computed = append(computed, results[:len(kernel.Outputs)]...)
		failures = append(failures, results[len(kernel.Outputs):]...)
	}
	for _, r := range p.outputs {
		outputs = append(outputs, value(r))
	}
	return outputs, failures
}

func (p *Program) numberWords() (words int) {
	for _, kernel := range p.steps {
		for i, role := range kernel.Roles {
			if role != Operand {
				words += kernel.params[i].Bytes() / 4
			}
		}
	}
	return words
}

// Module renders the program, with the arguments and results that Launch describes. Every kernel's
// arguments and every donation are checked on the way, since a plugin may abort on a bad program.
func (p *Program) Module() (text string, err error) {
	defer fault.Recover(&err)
	var b hlo.Builder
	inputs := make([]hlo.Value, len(p.inputs))
	for i, t := range p.inputs {
		inputs[i] = b.Parameter(t)
	}
	var words hlo.Value
	if count := p.numberWords(); count > 0 {
		words = b.Parameter(hlo.Type{DType: hlo.Uint32, Dims: []int{count}})
	}
	used := 0
	results, failures := p.inline(&b, inputs, func(_ Role, t hlo.Type) hlo.Value {
		count := t.Bytes() / 4
		used += count
		return words.Narrow(0, used-count, count).Bitcast(t.DType).Reshape(t.Dims...)
	})
	if len(failures) > 0 {
		first := b.Int(hlo.Int32, -1)
		for i := len(failures) - 1; i >= 0; i-- {
			first = failures[i].Select(i, first)
		}
		results = append(results, first)
	}
	donated := map[int]int{}
	for _, d := range p.donations {
		donated[d.input] = d.output
	}
	return b.Finish(results...).Module(donated)
}
