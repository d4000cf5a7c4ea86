package graph

import "encoding/binary"

// Launch is one run of a program. Whoever issues it must release its inputs and outputs.
type Launch struct {
	Program *Program
	Inputs  []*Cell
	// Numbers is the argument that follows the inputs, as little-endian Uint32 words. It may be empty.
	Numbers []byte
	Outputs []*Cell
	// Checks, if there are any, add a last result: the Int32 index of the first that failed, or -1.
	Checks []Check
}

// newLaunch gives the live nodes' outputs their cells. It returns nil if no node is live.
func newLaunch(nodes []node) *Launch {
	p := &Program{}
	launch := &Launch{Program: p}
	inputs := p.addSteps(nodes, nil)
	for _, input := range inputs {
		input.cell.holders.Add(1)
		launch.Inputs = append(launch.Inputs, input.cell)
	}
	for i := range nodes {
		if n := &nodes[i]; !n.dead {
			n.releaseOperands()
			launch.Numbers = n.appendNumbers(launch.Numbers)
			launch.Checks = append(launch.Checks, n.kernel.Checks...)
		}
	}
	eachOutput(nodes, func(v *Value) {
		if v.users == 0 {
			return
		}
		if donor := v.donor(); donor != nil {
			p.donations = append(p.donations, donation{donor.ref.input(), len(p.outputs)})
			donor.ref = 0
		}
		v.cell = &Cell{}
		v.cell.holders.Store(2)
		p.outputs, launch.Outputs = append(p.outputs, v.ref), append(launch.Outputs, v.cell)
	})
	eachOutput(nodes, func(v *Value) { v.ref, v.replaces = 0, nil })
	for _, input := range inputs {
		input.ref = 0
	}
	if len(p.steps) == 0 {
		return nil
	}
	return launch
}

func eachOutput(nodes []node, visit func(*Value)) {
	for i := range nodes {
		for j := range nodes[i].outputs {
			visit(&nodes[i].outputs[j])
		}
	}
}

// donor returns the input whose place in a storage v has taken, if v can take its memory too.
func (v *Value) donor() *Value {
	old := v.replaces
	for old != nil && old.cell == nil {
		old = old.replaces
	}
	if old == nil || !old.ref.isInput() || old.users > 0 || !old.Type.Equal(v.Type) {
		return nil
	}
	return old
}

func (n *node) appendNumbers(words []byte) []byte {
	numbers := n.numbers
	for i, role := range n.kernel.Roles {
		if role != Operand {
			size := len(words) + n.kernel.params[i].Bytes()
			words, numbers = binary.LittleEndian.AppendUint64(words, numbers[0])[:size], numbers[1:]
		}
	}
	return words
}
