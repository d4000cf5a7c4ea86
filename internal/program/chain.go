package program

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// A kernel that is fused of this many is a program's worth of work by itself. The eager cuts ask for as much.
const MinKernels = 64

// Chain is a trace or a capture as a few kernels, its links. Equal layers have the same kernel, and so are
// compiled once. The first values of its graph are its inputs. It must not be changed once it is built.
type Chain struct {
	Graph
	Outputs []ID
}

// Fusion says how to make kernels of the parts of a graph.
type Fusion struct {
	Name string
	// KeepsNumbers makes no number a constant, so that traces at other sizes can share a padded program.
	KeepsNumbers bool
	// IsFinelyCut says that no part is to count as large.
	IsFinelyCut bool
	// MayBeUnfused lets a kernel that does not fit run as those that it was made of.
	MayBeUnfused bool
}

// Link fuses each part into a link. Parts that differ only in their numbers share a kernel, which takes the numbers in which
// they do differ, such as a layer's own scale. The others become constants. A collective must be a part by itself, and stays as it is.
func (f Fusion) Link(g *Graph, parts []Part, inputs, outputs []ID) *Chain {
	calls, places := make([]Call, len(parts)), map[uint64]bool{}
	for _, set := range equalParts(parts) {
		if first := &g.Nodes[parts[set[0]].Nodes[0]]; first.Kernel.Collective != nil {
			for _, i := range set {
				calls[i] = g.Nodes[parts[i].Nodes[0]].Call
			}
			continue
		}
		place := placeOf(parts[set[0]].Program)
		for places[place] {
			place = kernel.Mix(place + 1)
		}
		places[place] = true
		for i, call := range f.fuse(place, g, hlo.Pick(parts, set)) {
			calls[set[i]] = call
		}
	}
	c, renamed := &Chain{}, make([]ID, len(g.Types))
	rename := func(ids []ID) (named []ID) {
		for _, id := range ids {
			named = append(named, renamed[id])
		}
		return named
	}
	for i, input := range inputs {
		renamed[input], c.Types = ID(i), append(c.Types, g.Types[input])
	}
	for i, part := range parts {
		calls[i].BeginsProgram = g.Nodes[part.Nodes[0]].BeginsProgram
		c.Add(calls[i], rename(part.Inputs))
		for j, output := range part.Outputs {
			renamed[output] = c.Nodes[i].First + ID(j)
		}
	}
	c.Outputs = rename(outputs)
	return c
}

// Fuse makes one kernel of a part, and treats its numbers as Link does.
func (f Fusion) Fuse(g *Graph, part Part) Call {
	return f.fuse(0, g, []Part{part})[0]
}

// equalParts groups the places of the parts that have the same program.
func equalParts(parts []Part) (sets [][]int) {
	places := map[string]int{}
	for i, part := range parts {
		key := string(part.Program.Key())
		if _, known := places[key]; !known {
			places[key], sets = len(sets), append(sets, nil)
		}
		sets[places[key]] = append(sets[places[key]], i)
	}
	return sets
}

// placeOf hashes the names of ops. It leaves out views, which come and go with sizes.
func placeOf(p *Program) (place uint64) {
	for _, k := range p.Kernels {
		if !k.OnlyMoves() {
			place = kernel.Mix(place + kernel.Hash(k.Name))
		}
	}
	return place
}

// fuse builds one kernel for some parts with the same program, and returns its call for each.
func (f Fusion) fuse(place uint64, g *Graph, parts []Part) []Call {
	p, calls, numbers := parts[0].Program, make([]Call, len(parts)), make([][]uint64, len(parts))
	for i, part := range parts {
		for _, node := range part.Nodes {
			numbers[i] = append(numbers[i], g.Nodes[node].Numbers...)
		}
	}
	b := kernel.Builder{Label: kernel.Label{Name: f.Name, Rules: p.Rules(false)}, IsLarge: len(p.Kernels) >= MinKernels && !f.IsFinelyCut, Place: place}
	inputs, position := make([]hlo.Value, len(p.Inputs)), -1
	for i, t := range p.Inputs {
		inputs[i] = b.Input(kernel.Operand, t)
	}
	var isPassed []bool
	outputs, failures := p.inline(&b.Builder, inputs, func(role kernel.Role, t hlo.Type) hlo.Value {
		position++
		number := numbers[0][position]
		isPassed = append(isPassed, true)
		if role != kernel.RandomKey && !f.KeepsNumbers && !slices.ContainsFunc(numbers, func(own []uint64) bool { return own[position] != number }) {
			isPassed[position] = false
			return b.Literal(t, binary.LittleEndian.AppendUint64(nil, number)[:t.Bytes()])
		}
		for i := range calls {
			calls[i].Numbers = append(calls[i].Numbers, numbers[i][position])
		}
		return b.Input(role, t)
	})
	for _, k := range p.Kernels {
		for _, check := range k.Checks {
			b.Check(check, failures[0])
			failures = failures[1:]
		}
	}
	fused := b.Kernel(outputs...)
	if f.MayBeUnfused {
		fused.Unfused = &unfused{p, g.Numbers(parts[0].Nodes, nil), isPassed}
	}
	for i := range calls {
		calls[i].Kernel = fused
	}
	return calls
}

// unfused is what a kernel was made of. isPassed says of each of its numbers whether a call of the kernel supplies it.
type unfused struct {
	program  *Program
	numbers  []byte
	isPassed []bool
}

// Unfused returns the launch of one fused kernel as that of the kernels within it, or nil if it is no such launch.
func (p *Program) Unfused(numbers []byte) (*Program, []byte) {
	u, _ := p.Kernels[0].Unfused.(*unfused)
	if u == nil || len(p.Kernels) > 1 {
		return nil, nil
	}
	outer, outputs := p.Graph(numbers)
	inner, results := u.program.Graph(u.numbers)
	call, isPassed, part := outer.Nodes[0], u.isPassed, Part{}
	// The inner inputs stand for the call's operands, which may repeat.
	standsFor := make([]ID, len(p.Inputs))
	for i, operand := range call.Operands {
		standsFor[operand] = ID(i)
	}
	for i, n := range inner.Nodes {
		for j, operand := range n.Operands {
			if int(operand) < len(call.Operands) {
				n.Operands[j] = standsFor[call.Operands[operand]]
			}
		}
		for j := range n.Numbers {
			if isPassed[0] {
				n.Numbers[j], call.Numbers = call.Numbers[0], call.Numbers[1:]
			}
			isPassed = isPassed[1:]
		}
		part.Nodes = append(part.Nodes, i)
	}
	for _, output := range outputs {
		part.Outputs = append(part.Outputs, results[output-call.First])
	}
	part.Inputs = standsFor
	_ = new(Maker).Make(&inner, &part)
	part.Program.Options = p.Options
	return part.Program, inner.Numbers(part.Nodes, nil)
}

// Matches compares two chains, and relies on no key. Either may be nil.
func (c *Chain) Matches(other *Chain) bool {
	if c == nil || other == nil {
		return c == other
	}
	return slices.Equal(c.Outputs, other.Outputs) && slices.EqualFunc(c.Nodes, other.Nodes, func(a, b Node) bool {
		return a.Kernel.Matches(b.Kernel) && slices.Equal(a.Operands, b.Operands) && slices.Equal(a.Numbers, b.Numbers)
	})
}
