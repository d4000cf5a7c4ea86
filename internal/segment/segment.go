// Package segment groups the nodes of a graph that torch.compile has traced.
//
// We want a graph to run as few calls into Go, with Python only for what no program can hold. A
// segment is a run of nodes for one device, which is traced once and then replayed as one op.
package segment

import "slices"

// Node is what the grouping needs to know of a node. Nodes and the graph's inputs are known by ids.
type Node struct {
	ID int `json:"id"`
	// Takes lists what its arguments refer to, in order.
	Takes []int `json:"takes"`
	// Device is empty if only Python can run the node.
	Device string `json:"device"`
	// Picks says that it picks one of the results of its first argument.
	Picks  bool `json:"picks"`
	IsView bool `json:"is_view"`
	// Writes says that it changes, and returns, its first argument.
	Writes bool `json:"writes"`
	// IsPure says that it may run before earlier nodes that it takes nothing from.
	IsPure bool `json:"is_pure"`
}

// Part is a segment, or else one node for Python to run.
type Part struct {
	Nodes     []int `json:"nodes"`
	IsSegment bool  `json:"is_segment"`
	// Inputs and Written are the values from outside that a segment only reads, and that it changes.
	Inputs  []int `json:"inputs"`
	Written []int `json:"written"`
	// Needed lists the nodes of a segment whose values are used after it.
	Needed []int `json:"needed"`
	// A program returns new tensors, which are the Outputs. Aliases are the nodes whose values must
	// share memory with another tensor, so Python takes them again after the program, in this order.
	Outputs []int `json:"outputs"`
	Aliases []int `json:"aliases"`
}

// run is the nodes of a part.
type run struct {
	nodes     []Node
	isSegment bool
}

// Group returns the parts in the order in which they must run. needed lists what is used afterwards.
func Group(nodes []Node, needed []int) []Part {
	isNeeded := map[int]bool{}
	mark(isNeeded, needed)
	runs := split(nodes)
	parts := make([]Part, len(runs))
	for i, r := range slices.Backward(runs) {
		parts[i] = r.part(isNeeded)
		for _, node := range r.nodes {
			mark(isNeeded, node.Takes)
		}
	}
	return parts
}

func mark(set map[int]bool, ids []int) {
	for _, id := range ids {
		set[id] = true
	}
}

func split(nodes []Node) (runs []run) {
	var open []Node
	isOpen, hasWritten := map[int]bool{}, false
	endSegment := func() {
		if open != nil {
			runs = append(runs, run{open, true})
		}
		open, isOpen, hasWritten = nil, map[int]bool{}, false
	}
	for _, node := range nodes {
		follows := slices.ContainsFunc(node.Takes, func(id int) bool { return isOpen[id] })
		// The items of a result that Python holds are for Python to pick.
		if node.Device != "" && (!node.Picks || isOpen[node.Takes[0]]) {
			if open != nil && open[0].Device != node.Device {
				endSegment()
			}
			open, isOpen[node.ID], hasWritten = append(open, node), true, hasWritten || node.Writes
			continue
		}
		// Any other node can move ahead of the open segment, which then need not end.
		if follows || !node.IsPure || hasWritten {
			endSegment()
		}
		runs = append(runs, run{nodes: []Node{node}})
	}
	endSegment()
	return runs
}

func (r run) part(isNeeded map[int]bool) Part {
	// A nil list would reach Python as None.
	p := Part{IsSegment: r.isSegment, Inputs: []int{}, Written: []int{}, Needed: []int{}, Outputs: []int{}, Aliases: []int{}}
	for _, node := range r.nodes {
		p.Nodes = append(p.Nodes, node.ID)
	}
	if r.isSegment {
		p.findInputs(r.nodes)
		p.findOutputs(r.nodes, isNeeded)
	}
	return p
}

func (p *Part) findInputs(nodes []Node) {
	isListed := map[int]bool{}
	for _, node := range nodes {
		if node.Writes && !isListed[node.Takes[0]] {
			p.Written, isListed[node.Takes[0]] = append(p.Written, node.Takes[0]), true
		}
	}
	mark(isListed, p.Nodes)
	for _, node := range nodes {
		for _, id := range node.Takes {
			if !isListed[id] {
				p.Inputs, isListed[id] = append(p.Inputs, id), true
			}
		}
	}
}

func (p *Part) findOutputs(nodes []Node, isNeeded map[int]bool) {
	isViewed := map[int]bool{}
	for _, node := range slices.Backward(nodes) {
		if isNeeded[node.ID] {
			p.Needed = append(p.Needed, node.ID)
		}
		switch {
		case !isNeeded[node.ID] && !isViewed[node.ID]:
		case node.Writes:
			p.Aliases = append(p.Aliases, node.ID)
		case node.IsView:
			p.Aliases = append(p.Aliases, node.ID)
			mark(isViewed, node.Takes)
		default:
			p.Outputs = append(p.Outputs, node.ID)
		}
	}
	slices.Reverse(p.Needed)
	slices.Reverse(p.Outputs)
	slices.Reverse(p.Aliases)
}
