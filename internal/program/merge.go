package program

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Several programs that run one after the other can be merged into one. Each stays as it is, with its own padding, numbers
// and flags. The merged dataflow wires up those parts, where any other wires up its kernels.

type part struct {
	*dataflow
	pinned []Start
	scopes []string
}

// Wiring says how the parts of a merged program pass values. Its inputs are numbered from -1 down, and the outputs of
// all the parts from 1 up.
type Wiring struct {
	// Operands holds the inputs of every part, in order.
	Operands, Outputs []int32
}

// Merge returns the program for some parts with the same options. It takes their numbers one after the other, and returns the
// flags of each part apart.
func Merge(parts []*Program, wiring Wiring) *Program {
	m, d := &Program{Options: parts[0].Options}, &dataflow{}
	for _, p := range parts {
		if p.devices != nil {
			m.devices = p.devices
		}
	}
	// takes holds the input whose memory each of the parts' outputs ends up with, or zero.
	computed, takes := []hlo.Type{{}}, []ref{0}
	for _, p := range parts {
		start, first := len(d.operands), len(computed)
		for i, t := range p.Inputs {
			r := ref(wiring.Operands[start+i])
			if d.operands = append(d.operands, r); r.isInput() && r.input() == len(d.Inputs) {
				d.Inputs = append(d.Inputs, t)
			}
		}
		computed, takes = append(computed, p.Results...), append(takes, make([]ref, len(p.Results))...)
		for _, donation := range p.Donations {
			donor := d.operands[start+donation.Input]
			if !donor.isInput() {
				donor = takes[donor]
			}
			takes[first+donation.Output] = donor
		}
		// The ranks of a collective must all have the same program, and each may take its own slices.
		if m.parts = append(m.parts, part{p.dataflow, p.Pinned, p.scopes}); m.devices != nil {
			m.parts[len(m.parts)-1].pinned = nil
		}
	}
	for i, output := range wiring.Outputs {
		if d.outputs = append(d.outputs, ref(output)); takes[output] != 0 {
			m.Donations = append(m.Donations, Donation{takes[output].input(), i})
		}
	}
	d.Results, d.digest = pick(d.outputs, nil, computed), dataflows.Sum(d)
	for _, p := range parts {
		d.Kernels = append(d.Kernels, p.Kernels...)
	}
	m.dataflow = d
	return m
}

// IsMerged reports whether the program comes from Merge.
func (p *Program) IsMerged() bool { return p.parts != nil }

// buildParts is build for a merged program.
func (p *Program) buildParts(b *hlo.Builder, inputs []hlo.Value, words hlo.Value) (outputs, flags []hlo.Value) {
	computed, operands, used := []hlo.Value{{}}, p.operands, 0
	for _, each := range p.parts {
		own, ownWords := &Program{dataflow: each.dataflow, Pinned: each.pinned, scopes: each.scopes}, hlo.Value{}
		if count, _ := own.Words(); count > 0 {
			ownWords, used = words.Narrow(0, used, count), used+count
		}
		results, ownFlags := own.build(b, pick(operands[:len(own.Inputs)], inputs, computed), ownWords)
		computed, flags, operands = append(computed, results...), append(flags, ownFlags...), operands[len(own.Inputs):]
	}
	return pick(p.outputs, inputs, computed), flags
}

// Weight returns that of all the kernels. It needs the recording lock.
func (d *dataflow) Weight() kernel.Weight {
	if d.weight == nil {
		d.weight = &kernel.Weight{}
		for _, k := range d.Kernels {
			d.weight.Add(k.Weight())
		}
	}
	return *d.weight
}

// FollowsProducts says of each output whether it depends on a matmul or a convolution, given the same of each input.
// It needs the recording lock.
func (d *dataflow) FollowsProducts(inputs []bool) (outputs []bool) {
	computed, operands := []bool{false}, d.operands
	for _, k := range d.Kernels {
		count := 0
		for _, role := range k.Roles {
			if role == kernel.Operand {
				count++
			}
		}
		follows := k.Weight().HasProducts || slices.Contains(pick(operands[:count], inputs, computed), true)
		computed, operands = append(computed, slices.Repeat([]bool{follows}, len(k.Outputs))...), operands[count:]
	}
	return pick(d.outputs, inputs, computed)
}
