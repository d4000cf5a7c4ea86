package schedule

import (
	"slices"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// regroupLists divides each long run of foreach ops. An optimizer's each visit every parameter, so no two stretches of
// them are alike. Regrouped by parameter they repeat with the model's layers, and are cut as other work is.
func (p *planner) regroupLists() {
	rest, begin := p.parts[0], 0
	p.parts = nil
	for i := range p.Ops {
		if op := &p.Ops[i]; op.IsOnLists {
			from, _ := slices.BinarySearch(rest, begin)
			if to, _ := slices.BinarySearch(rest, op.End); to-from >= program.MinKernels {
				p.parts, rest = slices.Concat(p.parts, [][]int{rest[:from]}, p.byTensor(rest[from:to])), rest[to:]
			}
		}
		begin = p.Ops[i].End
	}
	p.parts = append(p.parts, rest)
}

// byTensor reorders nodes so that those which pass values to each other are together, and cuts them.
func (p *planner) byTensor(nodes []int) (parts [][]int) {
	var c cutter
	ordered, context := make([]int, 0, len(nodes)), uint64(0)
	for _, members := range p.connected(nodes) {
		kind := tape.OpKind{IsHeavy: true}
		for _, i := range members {
			kind.Hash = kernel.Mix(kind.Hash + p.Nodes[i].Kernel.ShortKey())
		}
		// A parameter's shape says enough about its place in a layer, so the context is short.
		ordered, context = append(ordered, members...), context<<48^kind.Hash
		c.ops = append(c.ops, tape.Op{OpKind: kind, Context: context, End: len(ordered)})
	}
	for begin := 0; begin < len(ordered); {
		end := c.next(true)
		parts, begin = append(parts, ordered[begin:end]), end
	}
	return parts
}

// madeBy returns for each value the place among some nodes of the one that computes it, or -1.
func (p *planner) madeBy(nodes []int) []int {
	places := slices.Repeat([]int{-1}, len(p.Types))
	for place, i := range nodes {
		for id := p.Nodes[i].First; id < p.Nodes[i].End(); id++ {
			places[id] = place
		}
	}
	return places
}

// connected returns the groups of nodes that their own values join, in the order of their first nodes.
func (p *planner) connected(nodes []int) (groups [][]int) {
	madeBy, leaders := p.madeBy(nodes), make([]int, len(nodes))
	leader := func(i int) int {
		for leaders[i] != i {
			i, leaders[i] = leaders[i], leaders[leaders[i]]
		}
		return i
	}
	for place, i := range nodes {
		leaders[place] = place
		for _, operand := range p.Nodes[i].Operands {
			if from := madeBy[operand]; from >= 0 {
				a, b := leader(from), leader(place)
				leaders[max(a, b)] = min(a, b)
			}
		}
	}
	// All the groups share one list. A leader is the first of its group, so its place is known before the others'.
	counts, places, members := make([]int, len(nodes)), make([]int, len(nodes)), make([]int, len(nodes))
	for place := range nodes {
		counts[leader(place)]++
	}
	for place, i := range nodes {
		if counts[place] > 0 {
			places[place], groups, members = len(groups), append(groups, members[:0:counts[place]]), members[counts[place]:]
		}
		group := &groups[places[leader(place)]]
		*group = append(*group, i)
	}
	return groups
}
