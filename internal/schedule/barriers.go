package schedule

import (
	"slices"

	"torchtpu-go/internal/program"
)

// cutAtCollectives sets apart each collective that may not join the work around it. Those that may still belong to one
// group in each program. A check must have passed before the data behind it is sent, so it cannot share their program either.
func (p *planner) cutAtCollectives() {
	isApart := func(n *program.Node) bool {
		return n.Kernel.Collective != nil && (n.Group == 0 || n.IsApart || p.Cut == Layers)
	}
	p.splitBefore(func(earlier []int, n *program.Node) bool {
		return isApart(n) || isApart(&p.Nodes[earlier[0]]) || n.Kernel.Collective != nil && slices.ContainsFunc(earlier, func(i int) bool {
			other := &p.Nodes[i]
			return len(other.Kernel.Checks) > 0 || other.Kernel.Collective != nil && other.Group != n.Group
		})
	})
}

// On the CPU backend, to copy an array of this size takes longer than one more launch.
const minCopiedBytes = 1 << 21

// cutBeforePartialWrites cuts between a read of a large array and a write to a part of it. Nothing within a program
// orders the two, so XLA would copy the whole array first. Separate launches run in order.
func (p *planner) cutBeforePartialWrites() {
	p.splitBefore(func(earlier []int, n *program.Node) bool {
		if !n.Kernel.WritesInPart {
			return false
		}
		old := p.Facts[n.First].Replaces
		return old >= 0 && p.Types[old].Bytes() >= minCopiedBytes &&
			slices.ContainsFunc(earlier, func(i int) bool { return slices.Contains(p.Nodes[i].Operands, old) })
	})
}

// cutToFit divides the programs of a step that is short of memory. Only whole launches can have their results dropped, and a launch
// needs all of its dropped inputs at once. It cuts only before a matmul or a convolution, so that it has nothing stored that would be fused.
func (p *planner) cutToFit() {
	if p.Room == 0 {
		return
	}
	p.findLastUses()
	lastNode := make([]int, len(p.Facts))
	for i := range p.Nodes {
		for _, operand := range p.Nodes[i].Operands {
			if p.isLive[i] {
				lastNode[operand] = i
			}
		}
	}
	var parts [][]int
	for _, part := range p.parts {
		begin, bytes, isCounted := 0, 0, map[program.ID]bool{}
		for place, i := range part {
			n := &p.Nodes[i]
			if bytes > p.Room && n.Kernel.Weight().HasProducts {
				parts, begin, bytes = append(parts, part[begin:place]), place, 0
				clear(isCounted)
			}
			for _, id := range n.Operands {
				switch {
				case p.Facts[id].IsDropped && !isCounted[id]:
					bytes, isCounted[id] = bytes+p.Types[id].Bytes(), true
				case p.Facts[id].Stored == nil && isCounted[id] && lastNode[id] == i && p.lastUse[id] != forever:
					bytes, isCounted[id] = bytes-p.Types[id].Bytes(), false
				}
			}
			for id := n.First; id < n.End(); id++ {
				if p.lastUse[id] != never {
					bytes, isCounted[id] = bytes+p.Types[id].Bytes(), true
				}
			}
		}
		parts = append(parts, part[begin:])
	}
	p.parts = parts
}
