// Package program owns what is compiled: some kernels with their wiring, and no data. Maker.Make is the one function
// that makes a program, of some nodes of a Graph. A program can in turn be fused into a kernel.
package program

import (
	"slices"
	"strconv"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Program is kernels and their wiring. It is immutable once launched.
type Program struct {
	*dataflow
	// Options are the user's, for XLA.
	Options   map[string]string
	Donations []Donation
	// Pinned holds the starts of slices that are constants in this program, in the order of their words.
	Pinned []Start
	// scopes holds the scope of each kernel, or is nil if none has one.
	scopes []string
	// devices is set for a program with collectives.
	devices []int
	// parts is set for one from Merge.
	parts []part
}

// Donation lets an output take the memory of an input.
type Donation struct{ Input, Output int }

// Start is the word of a launch's numbers that holds the start of a slice, and its value.
type Start struct{ Word, Value int }

var programs canon.Encoder[Program]

// Of returns the program that runs a kernel once, and returns all of its outputs.
func Of(k *kernel.Kernel) *Program {
	var g Graph
	part := Part{Nodes: []int{0}}
	for i, role := range k.Roles {
		if role == kernel.Operand {
			part.Inputs, g.Types = append(part.Inputs, ID(len(g.Types))), append(g.Types, k.Params[i])
		}
	}
	g.Add(Call{Kernel: k}, part.Inputs)
	for id := g.Nodes[0].First; id < g.Nodes[0].End(); id++ {
		part.Outputs = append(part.Outputs, id)
	}
	_ = new(Maker).Make(&g, &part)
	return part.Program
}

// Key is equal for programs that can share an executable.
func (p *Program) Key() []byte { return programs.Append(make([]byte, 0, 32+6*len(p.Donations)), p) }

// Devices returns the devices that the program runs on together, or nil if any one can run it.
func (p *Program) Devices() []int { return p.devices }

// WithKernels returns a program like this one with padded kernels, which share the given number of variables.
func (p *Program) WithKernels(kernels []*kernel.Kernel, variables int) *Program {
	draft := *p.dataflow
	draft.Inputs, draft.Kernels, draft.variables = slices.Clone(p.Inputs), kernels, variables
	draft.EachInputUse(func(input, position, param int) { draft.Inputs[input] = kernels[position].Params[param] })
	return &Program{dataflow: draft.clone()}
}

// PaddedAs returns a copy of the program that computes what one from WithKernels does.
func (p Program) PaddedAs(padded *Program) *Program {
	p.dataflow = padded.dataflow
	return &p
}

// Numbered returns the program with each kernel's position as its scope, so that its text says where every
// instruction came from.
func (p Program) Numbered() *Program {
	p.scopes = make([]string, len(p.Kernels))
	for position := range p.Kernels {
		p.scopes[position] = strconv.Itoa(position) + "/"
	}
	rest := p.scopes
	p.parts = slices.Clone(p.parts)
	for i, each := range p.parts {
		p.parts[i].scopes, rest = rest[:len(each.Kernels)], rest[len(each.Kernels):]
	}
	return &p
}

// Bytes returns the size of the inputs, of the outputs, and of the outputs that take an input's memory.
func (p *Program) Bytes() (inputs, outputs, donated int) {
	for _, t := range p.Inputs {
		inputs += t.Bytes()
	}
	for _, t := range p.Results {
		outputs += t.Bytes()
	}
	for _, d := range p.Donations {
		donated += p.Inputs[d.Input].Bytes()
	}
	return inputs, outputs, donated
}

// Donated maps each input that gives its memory away to the output that takes it.
func (p *Program) Donated() map[int]int {
	donated := map[int]int{}
	for _, d := range p.Donations {
		donated[d.Input] = d.Output
	}
	return donated
}

// Words returns the length of a launch's numbers, and the places among them of the starts of slices.
func (p *Program) Words() (count int, starts []int) {
	if p.parts != nil {
		for _, each := range p.parts {
			own, _ := (&Program{dataflow: each.dataflow}).Words()
			count += own
		}
		return count, nil
	}
	count = p.variables
	for _, k := range p.Kernels {
		for i, role := range k.Roles {
			if role == kernel.Number && k.IsView() && k.Params[i].DType == hlo.Int32 {
				starts = append(starts, count)
			}
			if role == kernel.Number || role == kernel.RandomKey {
				count += k.Params[i].Bytes() / 4
			}
		}
	}
	return count, starts
}

// inline builds the kernels. number supplies each parameter that is not an operand, in order.
func (p *Program) inline(b *hlo.Builder, inputs []hlo.Value, number func(kernel.Role, hlo.Type) hlo.Value) (outputs, failures []hlo.Value) {
	computed, operands := []hlo.Value{{}}, p.operands
	for position, k := range p.Kernels {
		b.Op = k.Name
		if p.scopes != nil {
			b.Scope = p.scopes[position]
		}
		args := make([]hlo.Value, len(k.Roles))
		for i, role := range k.Roles {
			if role == kernel.Operand {
				args[i], operands = pick(operands[:1], inputs, computed)[0], operands[1:]
			} else {
				args[i] = number(role, k.Params[i])
			}
		}
		results := b.Inline(k.Func, args...)
		computed = append(computed, results[:len(k.Outputs)]...)
		failures = append(failures, results[len(k.Outputs):]...)
	}
	b.Scope, b.Op = "", ""
	return pick(p.outputs, inputs, computed), failures
}

// Func builds the program as one function. That takes the inputs, and then the numbers, if there are any. It returns the
// outputs, and then, if there are checks, their flags: a byte for each that is not zero if it has failed.
func (p *Program) Func() *hlo.Func {
	var b hlo.Builder
	inputs := make([]hlo.Value, len(p.Inputs))
	for i, t := range p.Inputs {
		inputs[i] = b.Parameter(t)
	}
	var words hlo.Value
	if count, _ := p.Words(); count > 0 {
		words = b.Parameter(hlo.Type{DType: hlo.Uint32, Dims: []int{count}})
	}
	build := p.build
	if p.parts != nil {
		build = p.buildParts
	}
	outputs, flags := build(&b, inputs, words)
	return b.Finish(append(outputs, flags...)...)
}

func (p *Program) build(b *hlo.Builder, inputs []hlo.Value, words hlo.Value) (outputs, flags []hlo.Value) {
	used, pinned := p.variables, p.Pinned
	outputs, failures := p.inline(b, inputs, func(role kernel.Role, t hlo.Type) hlo.Value {
		if role == kernel.Sizes {
			return words.Narrow(0, 0, p.variables).Bitcast(t.DType)
		}
		count := t.Bytes() / 4
		used += count
		if len(pinned) > 0 && pinned[0].Word == used-count {
			value := pinned[0].Value
			pinned = pinned[1:]
			return b.Int(hlo.Int32, value)
		}
		return words.Narrow(0, used-count, count).Bitcast(t.DType).Reshape(t.Dims...)
	})
	if len(failures) > 0 {
		flags = append(flags, hlo.Stack(0, failures...).Convert(hlo.Uint8))
	}
	return outputs, flags
}
