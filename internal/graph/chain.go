package graph

import (
	"slices"
)

// Chain is a large trace as a few kernels, its links, each of which is launched as a program. Equal layers
// have the same kernel, and so are compiled once. It must not be changed once it is built.
type Chain struct {
	links []link
	// outputs, and the operands of links, name the chain's inputs and the outputs of its links as a
	// Program's refs do.
	outputs []ref
}

type link struct {
	kernel   *Kernel
	operands []ref
	// numbers has one for each of the kernel's numbers and keys. Those in the place of keys are not used.
	numbers []uint64
}

// Record adds a call of each link, and returns the chain's outputs.
func (c *Chain) Record(r *Recorder, inputs []*Value, nextKey func() uint64) []*Value {
	computed := []*Value{nil}
	appendValues := func(values []*Value, refs []ref) []*Value {
		for _, each := range refs {
			if each.isInput() {
				values = append(values, inputs[each.input()])
			} else {
				values = append(values, computed[each])
			}
		}
		return values
	}
	var operands []*Value
	var numbers []uint64
	for _, l := range c.links {
		operands, numbers = appendValues(operands[:0], l.operands), append(numbers[:0], l.numbers...)
		for i, role := range l.kernel.Roles[len(operands):] {
			if role == RandomKey {
				numbers[i] = nextKey()
			}
		}
		outputs := r.Record(l.kernel, operands, numbers)
		for i := range outputs {
			computed = append(computed, &outputs[i])
		}
	}
	return appendValues(make([]*Value, 0, len(c.outputs)), c.outputs)
}

// Kernels returns that of each link.
func (c *Chain) Kernels() (kernels []*Kernel) {
	for _, l := range c.links {
		kernels = append(kernels, l.kernel)
	}
	return kernels
}

// FlushLinks is Flush for when only a chain is pending, with the views of its inputs and outputs. Each link
// becomes a program.
func (r *Recorder) FlushLinks() {
	r.dropDead()
	r.nodes = withoutDead(r.nodes)
	places, links := make([]int, len(r.nodes)), 0
	for i := range r.nodes {
		places[i] = floating
		if r.nodes[i].kernel.Name != viewName {
			places[i], links = links, links+1
		}
	}
	programs := distribute(r.nodes, places, max(links, 1))
	r.nodes = r.nodes[:0]
	var ends []int
	for _, nodes := range programs {
		r.nodes = append(r.nodes, nodes...)
		ends = append(ends, len(r.nodes))
	}
	r.cutAt(false, ends...)
	r.cutter.reset()
}

// Matches compares two chains, and relies on no key. Either may be nil.
func (c *Chain) Matches(other *Chain) bool {
	if c == nil || other == nil {
		return c == other
	}
	return slices.Equal(c.outputs, other.outputs) && slices.EqualFunc(c.links, other.links, func(a, b link) bool {
		return a.kernel.Matches(b.kernel) && slices.Equal(a.operands, b.operands) && slices.Equal(a.numbers, b.numbers)
	})
}

// floating is the place of a node that only moves data, and so may go into whichever part suits it.
const floating = -1

// distribute divides nodes among parts, given the part of each one that is not floating. A floating node
// goes with the first node that uses it, so that XLA reads a view in place. If none does, it goes with the
// last node that it uses, so that a result is stored by the program that computes it.
func distribute(nodes []node, places []int, count int) [][]node {
	// For now, a value's ref is the position of its node, plus one.
	for i := range nodes {
		for j := range nodes[i].outputs {
			nodes[i].outputs[j].ref = ref(i + 1)
		}
	}
	defer eachOutput(nodes, func(v *Value) { v.ref = 0 })
	for i, place := range slices.Backward(places) {
		for _, operand := range nodes[i].operands {
			if from := operand.ref - 1; from >= 0 && place != floating && (places[from] == floating || places[from] > place) {
				places[from] = place
			}
		}
	}
	parts := make([][]node, count)
	for i := range nodes {
		if places[i] == floating {
			for _, operand := range nodes[i].operands {
				if operand.ref > 0 {
					places[i] = max(places[i], places[operand.ref-1])
				}
			}
		}
		if places[i] == floating {
			places[i] = count - 1
		}
		parts[places[i]] = append(parts[places[i]], nodes[i])
	}
	return parts
}
