package graph

import (
	"encoding/binary"

	"torchtpu-go/internal/hlo"
)

// Trace records work on stand-in values, and fuses it into one kernel that can be called many times.
type Trace struct {
	Recorder
	inputs []*Value
}

// Input adds an operand to the kernel, and returns its stand-in.
func (t *Trace) Input(typ hlo.Type) *Value {
	t.inputs = append(t.inputs, &Value{Type: typ})
	return t.inputs[len(t.inputs)-1]
}

// Fuse ends the trace. The kernel takes a parameter for each RandomKey. Numbers become constants,
// unless it keepsNumbers, so that traces at other sizes can share a padded program: then kept holds them.
func (t *Trace) Fuse(name string, outputs []*Value, keepsNumbers bool) (kernel *Kernel, kept []uint64) {
	for _, output := range outputs {
		output.Retain()
	}
	t.dropDead()
	var p Program
	nodes := withoutDead(t.nodes)
	p.addKernels(nodes, t.inputs)
	for _, output := range outputs {
		p.outputs = append(p.outputs, output.ref)
	}
	b := KernelBuilder{Label: Label{name, p.Rules(false)}, fused: len(nodes)}
	_, results := b.inlineNodes(&p, nodes, func(role Role, _ int, number uint64) bool {
		if role == Number && keepsNumbers {
			kept = append(kept, number)
		}
		return role == RandomKey || keepsNumbers
	})
	return b.Kernel(results...), kept
}

// inlineNodes builds the program of some nodes, with their checks, into a kernel that takes its inputs as
// operands. Each of their numbers and keys, in order, becomes a parameter if it varies, and else a constant.
func (b *KernelBuilder) inlineNodes(p *Program, nodes []node, varies func(role Role, position int, number uint64) bool) (inputs, outputs []hlo.Value) {
	var numbers []uint64
	var checks []Check
	for _, n := range nodes {
		numbers, checks = append(numbers, n.numbers...), append(checks, n.kernel.Checks...)
	}
	inputs = make([]hlo.Value, len(p.Inputs))
	for i, typ := range p.Inputs {
		inputs[i] = b.Input(Operand, typ)
	}
	position := -1
	outputs, failures := p.inline(&b.Builder, inputs, func(role Role, typ hlo.Type) hlo.Value {
		position++
		if varies(role, position, numbers[position]) {
			return b.Input(role, typ)
		}
		bits := binary.LittleEndian.AppendUint64(nil, numbers[position])
		return b.Literal(typ, bits[:typ.Bytes()])
	})
	for i, check := range checks {
		b.Check(check, failures[i])
	}
	return inputs, outputs
}
