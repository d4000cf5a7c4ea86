package graph

// A shorter run of foreach ops stays in one program with its neighbours.
const minListKernels = 64

// byTensor divides nodes into programs. An optimizer's foreach ops each visit every parameter, so
// no two stretches of them are alike. Regrouped by parameter they repeat with the model's layers,
// and are cut as other work is.
func (r *Recorder) byTensor(nodes []node) (programs [][]node) {
	begin := 0
	for i := 0; i < len(nodes); i++ {
		end := i
		for end < len(nodes) && nodes[end].inList {
			end++
		}
		if end-i >= minListKernels {
			if i > begin {
				programs = append(programs, nodes[begin:i])
			}
			programs, begin = append(programs, r.regrouped(nodes[i:end])...), end
		}
		i = end
	}
	if begin < len(nodes) {
		programs = append(programs, nodes[begin:])
	}
	return programs
}

// regrouped reorders nodes so that those which pass values to each other are together, and cuts them.
func (r *Recorder) regrouped(nodes []node) (programs [][]node) {
	var c cutter
	ordered := r.ordered[:0]
	for _, members := range connected(nodes) {
		kind := OpKind{heavy: true}
		for _, i := range members {
			ordered, kind.hash = append(ordered, nodes[i]), Mix(kind.hash+nodes[i].kernel.likeness)
		}
		// A parameter's shape says enough about its place in a layer.
		c.recent <<= 40
		c.add(kind, len(ordered))
	}
	copy(nodes, ordered)
	clear(ordered)
	r.ordered, ordered = ordered, nodes
	for len(ordered) > 0 {
		count := c.nextOfLast()
		programs, ordered = append(programs, ordered[:count]), ordered[count:]
	}
	return programs
}

// connected returns the groups of nodes that pending values join, in the order of their first nodes.
func connected(nodes []node) [][]int {
	leaders := make([]int, len(nodes))
	leader := func(i int) int {
		for leaders[i] != i {
			i, leaders[i] = leaders[i], leaders[leaders[i]]
		}
		return i
	}
	for i := range nodes {
		leaders[i] = i
		for _, operand := range nodes[i].operands {
			if operand.ref > 0 {
				a, b := leader(int(operand.ref)-1), leader(i)
				leaders[max(a, b)] = min(a, b)
			}
		}
		for j := range nodes[i].outputs {
			nodes[i].outputs[j].ref = ref(i + 1)
		}
	}
	eachOutput(nodes, func(v *Value) { v.ref = 0 })
	// All the groups share one list. A leader is the first of its group, so its place is known before the others'.
	counts, places, members := make([]int, len(nodes)), make([]int, len(nodes)), make([]int, len(nodes))
	for i := range nodes {
		counts[leader(i)]++
	}
	var groups [][]int
	for i := range nodes {
		if counts[i] > 0 {
			places[i], groups, members = len(groups), append(groups, members[:0:counts[i]]), members[counts[i]:]
		}
		group := &groups[places[leader(i)]]
		*group = append(*group, i)
	}
	return groups
}
