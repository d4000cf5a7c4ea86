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
