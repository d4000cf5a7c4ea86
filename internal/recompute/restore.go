package recompute

import (
	"slices"

	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// Restoring returns the launch for those of some values that are dropped, and come from the oldest launch that any of them does.
// It returns nil if none is dropped. Its inputs may be, but those come from older launches.
func (all *Launches) Restoring(values []*tape.Value) *Launch {
	var f *forward
	for _, v := range values {
		if at := all.places[v]; v.IsDropped() && (f == nil || at.number < f.number) {
			f = at.forward
		}
	}
	if f == nil {
		return nil
	}
	var wanted []program.ID
	for _, v := range values {
		if at := all.places[v]; v.IsDropped() && at.forward == f {
			wanted = append(wanted, at.id)
		}
	}
	// A node is not to run twice, so each that runs restores all that will be asked of it.
	isAwaited := func(v *tape.Value) bool { return v != nil && v.IsDropped() && !v.IsOnlyPinned() && !v.IsSpent() }
	isSource := func(v *tape.Value) bool { return v.IsResident() && !v.IsVolatile }
	for _, s := range all.trace(f, wanted, isSource).steps {
		for n, id := &f.graph.Nodes[s.node], f.graph.Nodes[s.node].First; id < n.End(); id++ {
			if isAwaited(f.values[id]) {
				wanted = append(wanted, id)
			}
		}
	}
	slices.Sort(wanted)
	wanted = slices.Compact(wanted)
	return all.launchOf(f, all.trace(f, wanted, isSource), wanted)
}

// launchOf makes a program of a path. It keeps the padding of the launch that it is a part of, so it draws the same random numbers.
func (all *Launches) launchOf(f *forward, p path, outputs []program.ID) *Launch {
	l, g, renamed := &Launch{}, program.Graph{Sizes: f.graph.Sizes}, make([]program.ID, len(f.values))
	var part program.Part
	for _, id := range p.sources {
		renamed[id], l.Inputs = program.ID(len(g.Types)), append(l.Inputs, f.values[id])
		part.Inputs, g.Types = append(part.Inputs, renamed[id]), append(g.Types, f.graph.Types[id])
	}
	for position, s := range p.steps {
		n, operands := &f.graph.Nodes[s.node], make([]program.ID, len(s.operands))
		for i, place := range s.operands {
			operands[i] = renamed[n.Operands[place]]
		}
		g.Add(program.Call{Kernel: s.Kernel, Numbers: n.Numbers, Scope: n.Scope}, operands)
		for i, id := range s.outputs {
			renamed[id] = g.Nodes[position].First + program.ID(i)
		}
		part.Nodes, l.Sites, l.Calls = append(part.Nodes, position), append(l.Sites, f.Sites[s.node]), append(l.Calls, f.Calls[s.node])
	}
	for _, id := range outputs {
		part.Outputs, l.Outputs = append(part.Outputs, renamed[id]), append(l.Outputs, f.values[id])
	}
	_ = all.maker.Make(&g, &part)
	l.Program, l.Numbers = part.Program, g.Numbers(part.Nodes, g.Sizes)
	l.Program.Options = f.Program.Options
	return l
}
