package schedule

import (
	"cmp"
	"math"
	"slices"

	"torchtpu-go/internal/program"
)

// A value's last use is one of these two, or else the number of a launch.
const (
	never   = -1
	forever = math.MaxInt32
)

// dropDead finds the nodes that nothing needs, and makes one part of the others that are taken.
// The old value of a write counts as needed, since the write may be undone.
func (p *planner) dropDead() {
	isNeeded := zeroed(&p.history.tables.isNeeded, len(p.Facts))
	for id := range p.Facts {
		isNeeded[id] = p.Facts[id].Holders > 0
	}
	p.isLive = zeroed(&p.history.tables.isLive, len(p.Nodes))
	for i := len(p.Nodes) - 1; i >= 0; i-- {
		switch n := &p.Nodes[i]; {
		case n.Kernel == nil:
		case n.Kernel.HasEffects() || slices.Contains(isNeeded[n.First:n.End()], true):
			p.isLive[i] = true
			for _, operand := range n.Operands {
				isNeeded[operand] = true
			}
		default:
			p.Dead = append(p.Dead, i)
		}
	}
	part := make([]int, 0, p.Schedule.Count)
	for i, isLive := range p.isLive[:p.Schedule.Count] {
		if isLive {
			part = append(part, i)
		}
	}
	p.parts = [][]int{part}
}

func (p *planner) takeAll() {
	p.Load(-1)
	p.Schedule.Count = cmp.Or(p.Policy.Count, len(p.Nodes))
}

// splitBefore cuts each part before the nodes that a function picks, and drops the empty ones. The function is given the part so far.
func (p *planner) splitBefore(picks func(earlier []int, n *program.Node) bool) {
	p.parts = slices.DeleteFunc(p.parts, func(part []int) bool { return len(part) == 0 })
	for number := 0; number < len(p.parts); number++ {
		for i, part := 1, p.parts[number]; i < len(part); i++ {
			if picks(part[:i], &p.Nodes[part[i]]) {
				p.parts = slices.Replace(p.parts, number, number+1, part[:i], part[i:])
				break
			}
		}
	}
}

// findLastUses fills lastUse for the present parts. It returns whether each value is the old one of a write that is taken.
func (p *planner) findLastUses() (isOverwritten []bool) {
	p.lastUse, isOverwritten = zeroed(&p.history.tables.lastUse, len(p.Facts)), zeroed(&p.history.tables.isOverwritten, len(p.Facts))
	for id := range p.Facts {
		p.lastUse[id] = p.Facts[id].Holders
	}
	for _, w := range p.Writes {
		if w.After <= p.Schedule.Count {
			p.lastUse[w.Old], isOverwritten[w.Old] = p.lastUse[w.Old]-1, true
		}
	}
	for id, holders := range p.lastUse {
		if p.lastUse[id] = never; holders > 0 {
			p.lastUse[id] = forever
		}
	}
	use := func(node int, by int32) {
		for _, operand := range p.Nodes[node].Operands {
			p.lastUse[operand] = max(p.lastUse[operand], by)
		}
	}
	for i := p.Schedule.Count; i < len(p.Nodes); i++ {
		if p.isLive[i] {
			use(i, forever)
		}
	}
	for number, part := range p.parts {
		for _, i := range part {
			use(i, int32(number))
		}
	}
	return isOverwritten
}

// makePrograms gives each part a launch, whose outputs are the values that are needed after it.
func (p *planner) makePrograms() {
	isOverwritten := p.findLastUses()
	p.Launches = make([]Launch, len(p.parts))
	for number, nodes := range p.parts {
		l := &p.Launches[number]
		l.Nodes, l.sizes, l.Inputs, l.Outputs = nodes, p.Sizes, make([]program.ID, 0, len(nodes)), make([]program.ID, 0, len(nodes))
		for _, i := range nodes {
			n := &p.Nodes[i]
			// The other ranks count on a collective that runs alone, whether or not this one uses its result.
			isCountedOn := n.Kernel.Collective != nil && len(nodes) == 1
			for id := n.First; id < n.End(); id++ {
				if p.lastUse[id] > int32(number) || isCountedOn {
					l.Outputs = append(l.Outputs, id)
				} else if isOverwritten[id] {
					l.Overwritten = append(l.Overwritten, id)
				}
			}
		}
		p.Err = cmp.Or(p.Err, p.history.maker.Make(&p.Graph, &l.Part))
		l.Program.Options, l.Exact = p.Options, l.Program
	}
}

// IsIdle reports whether a launch has no effect. Its nodes were kept only for a value that has since been overwritten.
func (l *Launch) IsIdle() bool {
	for _, k := range l.Exact.Kernels {
		if k.HasEffects() {
			return false
		}
	}
	return len(l.Outputs) == 0
}

func (p *planner) packNumbers() {
	for i := range p.Launches {
		l := &p.Launches[i]
		l.Numbers = p.Numbers(l.Nodes, l.sizes)
	}
}
