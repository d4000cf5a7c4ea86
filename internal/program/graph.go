package program

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// ID numbers the values of a Graph, from zero up.
type ID int32

// Graph is calls of kernels on numbered values. Those that no node computes are its inputs.
type Graph struct {
	// Types holds that of each value.
	Types []hlo.Type
	Nodes []Node
	// Sizes holds the true sizes, if the kernels are padded.
	Sizes []int
}

// Call is all that a node says besides its wiring.
type Call struct {
	// Kernel is nil in a node that has been dropped.
	Kernel *kernel.Kernel
	// Numbers holds the bits of each number and random key, in the order of the parameters.
	Numbers []uint64
	// Scope goes before the kernel's name in a program's text.
	Scope string
	// Group is not zero for a collective that may share a program with other work, and with collectives of that Group.
	// With IsApart, that has to wait until its window is merged.
	Group   int32
	IsApart bool
	// BeginsProgram marks a link of a chain at which a program is to begin.
	BeginsProgram bool
}

// Node is one call of a kernel.
type Node struct {
	Call
	Operands []ID
	// First is the first of its outputs, which are numbered in a row.
	First ID
}

// End returns the ID after the node's last output.
func (n *Node) End() ID { return n.First + ID(len(n.Kernel.Outputs)) }

// Add adds a node, with a value for each of its outputs.
func (g *Graph) Add(call Call, operands []ID) {
	g.Nodes = append(g.Nodes, Node{call, operands, ID(len(g.Types))})
	g.Types = append(g.Types, call.Kernel.Outputs...)
}

// Part is some nodes of a Graph, as a program.
type Part struct {
	Program *Program
	// Nodes holds their places in the graph, in the order of the program's kernels.
	Nodes           []int
	Inputs, Outputs []ID
}

// Maker makes programs. It recognises those that it has made lately, so that in a loop which has settled it
// allocates no dataflow and computes no digest. The zero Maker is ready for use, by one goroutine.
type Maker struct {
	// Verifies has each dataflow that is recognised built anew, and compared.
	Verifies bool
	recent   recentDataflows
	// These are reused from call to call. refs holds the place of each value in the program, and is zero between calls.
	draft dataflow
	refs  []ref
}

// Make is the one way from nodes to a program, which it gives to the part. It adds to the part's inputs any other value
// that the nodes take from outside. Only verifying can give an error, and the program is right even then.
func (m *Maker) Make(g *Graph, part *Part) (err error) {
	m.refs = slices.Grow(m.refs[:0], len(g.Types))[:len(g.Types)]
	p, d, last := &Program{}, &m.draft, ref(0)
	*d = dataflow{Inputs: d.Inputs[:0], Kernels: d.Kernels[:0], operands: d.operands[:0], outputs: d.outputs[:0], variables: len(g.Sizes)}
	for i, input := range part.Inputs {
		m.refs[input] = ref(-i - 1)
	}
	for position, i := range part.Nodes {
		n := &g.Nodes[i]
		for _, operand := range n.Operands {
			if m.refs[operand] == 0 {
				part.Inputs = append(part.Inputs, operand)
				m.refs[operand] = ref(-len(part.Inputs))
			}
			d.operands = append(d.operands, m.refs[operand])
		}
		for id := n.First; id < n.End(); id++ {
			last++
			m.refs[id] = last
		}
		if d.Kernels = append(d.Kernels, n.Kernel); n.Kernel.Collective != nil {
			p.devices = n.Kernel.Collective.Devices()
		}
		if n.Scope != "" {
			if p.scopes == nil {
				p.scopes = make([]string, len(part.Nodes))
			}
			p.scopes[position] = n.Scope + "/"
		}
	}
	for _, output := range part.Outputs {
		d.outputs = append(d.outputs, m.refs[output])
	}
	for _, input := range part.Inputs {
		d.Inputs, m.refs[input] = append(d.Inputs, g.Types[input]), 0
	}
	for _, i := range part.Nodes {
		clear(m.refs[g.Nodes[i].First:g.Nodes[i].End()])
	}
	if part.Program = p; p.devices != nil {
		// A key leaves out a kernel's Collective, so an equal dataflow may hold another one.
		p.dataflow = d.clone()
	} else {
		p.dataflow, err = m.recent.recognised(d, m.Verifies)
	}
	return err
}

// Numbers packs the true sizes and then the numbers of some nodes, as the little-endian Uint32 words that a launch takes.
func (g *Graph) Numbers(nodes []int, sizes []int) (packed []byte) {
	count := len(sizes)
	for _, i := range nodes {
		count += 2 * len(g.Nodes[i].Numbers)
	}
	packed = make([]byte, 0, 4*count)
	for _, size := range sizes {
		packed = binary.LittleEndian.AppendUint32(packed, uint32(size))
	}
	for _, i := range nodes {
		for j, number := range g.Nodes[i].Numbers {
			packed = binary.LittleEndian.AppendUint64(packed, number)[:len(packed)+g.Nodes[i].Kernel.NumberBytes[j]]
		}
	}
	return packed
}

// Graph undoes Make, given a launch's numbers. The program's inputs become the first values.
func (p *Program) Graph(numbers []byte) (g Graph, outputs []ID) {
	take := func(size int) uint64 {
		var word [8]byte
		numbers = numbers[copy(word[:size], numbers):]
		return binary.LittleEndian.Uint64(word[:])
	}
	ids := func(refs []ref) (ids []ID) {
		for _, r := range refs {
			if r.isInput() {
				ids = append(ids, ID(r.input()))
			} else {
				ids = append(ids, ID(len(p.Inputs))+ID(r)-1)
			}
		}
		return ids
	}
	g.Types = slices.Clone(p.Inputs)
	for range p.variables {
		g.Sizes = append(g.Sizes, int(take(4)))
	}
	operands := ids(p.operands)
	for position, k := range p.Kernels {
		call, count := Call{Kernel: k}, 0
		for _, size := range k.NumberBytes {
			call.Numbers = append(call.Numbers, take(size))
		}
		if p.scopes != nil && p.scopes[position] != "" {
			call.Scope = p.scopes[position][:len(p.scopes[position])-1]
		}
		for _, role := range k.Roles {
			if role == kernel.Operand {
				count++
			}
		}
		g.Add(call, operands[:count])
		operands = operands[count:]
	}
	return g, ids(p.outputs)
}
