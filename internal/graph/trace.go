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

// Fuse ends the trace. Numbers become constants, but the kernel takes a parameter for each RandomKey.
func (t *Trace) Fuse(outputs []*Value) *Kernel {
	for _, output := range outputs {
		output.Retain()
	}
	t.dropDead()
	var p Program
	nodes := withoutDead(t.nodes)
	p.addSteps(nodes, t.inputs)
	for _, output := range outputs {
		p.outputs = append(p.outputs, output.ref)
	}
	var numbers []uint64
	var checks []Check
	for _, n := range nodes {
		numbers, checks = append(numbers, n.numbers...), append(checks, n.kernel.Checks...)
	}

	var b KernelBuilder
	inputs := make([]hlo.Value, len(p.Inputs))
	for i, typ := range p.Inputs {
		inputs[i] = b.Input(Operand, typ)
	}
	results, failures := p.inline(&b.Builder, inputs, func(role Role, typ hlo.Type) hlo.Value {
		bits := binary.LittleEndian.AppendUint64(nil, numbers[0])
		if numbers = numbers[1:]; role == RandomKey {
			return b.Input(role, typ)
		}
		return b.Literal(typ, bits[:typ.Bytes()])
	})
	for i, check := range checks {
		b.Check(check, failures[i])
	}
	kernel := b.Kernel(results...)
	kernel.Rules = p.Rules(false)
	return kernel
}
