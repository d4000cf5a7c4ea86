package tape

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/program"
)

// Work is a thread's pending work as plain data. It is all that a schedule is computed from.
type Work struct {
	program.Graph
	// Facts holds what is known of each value.
	Facts []Fact
	Ops   []Op
	// Writes lists those whose old values are given up once they are cut.
	Writes []Overwritten
	// Repeat is the thread's.
	Repeat []uint64

	// Values holds the value behind each ID, if the work was read from a tape.
	Values   []*Value
	operands []program.ID
	unread   *Thread
}

// Fact is what a schedule must know about a value, besides its type.
type Fact struct {
	// Stored is the type of its cell. It is nil while the value is pending.
	Stored *hlo.Type
	// Holders counts its users, other than the nodes of this work.
	Holders int32
	// Replaces is the value whose memory it may take, or None.
	Replaces                         program.ID
	IsParameter, IsShared, IsDropped bool
}

// None stands for no value.
const None program.ID = -1

// Overwritten is the old value of a write that comes after so many nodes.
type Overwritten struct {
	Old   program.ID
	After int
}

// Read makes the work that of a thread, and reuses its lists. The given values come first.
func (w *Work) Read(t *Thread, first ...*Value) {
	w.Types, w.Nodes, w.Facts, w.Writes, w.Values, w.operands = w.Types[:0], w.Nodes[:0], w.Facts[:0], w.Writes[:0], w.Values[:0], w.operands[:0]
	w.Ops, w.Repeat, w.unread = t.Ops, t.Repeat, t
	for _, v := range first {
		w.ID(v)
	}
}

// Load fills in the nodes, if that has not been done: at least count, or all if that is negative. Most eager cuts take a third of
// the work, so it leaves out those at the end that are sure to be needed. They then count among the holders of their operands.
func (w *Work) Load(count int) {
	t := w.unread
	if w.unread = nil; t == nil {
		return
	}
	end := len(t.Nodes)
	for count >= 0 && end > count && t.Nodes[end-1].isUsed() {
		end--
	}
	for i := range end {
		n, begin := &t.Nodes[i], len(w.operands)
		for _, operand := range n.Operands {
			id := w.ID(operand)
			w.operands = append(w.operands, id)
			w.Facts[id].Holders--
		}
		first := len(w.Values)
		w.Nodes = slices.Grow(w.Nodes, 1)[:i+1]
		w.Nodes[i].Call, w.Nodes[i].Operands, w.Nodes[i].First = n.Call, w.operands[begin:], program.ID(first)
		for j := range n.Outputs {
			w.add(&n.Outputs[j])
		}
		for j := range n.Outputs {
			if old := n.Outputs[j].Replaces; old != nil {
				id := w.ID(old)
				w.Facts[first+j].Replaces = id
			}
		}
	}
	for i := range t.Writes {
		if write := &t.Writes[i]; write.After <= end && write.Old != nil && !write.KeepsOld && w.has(write.Old) {
			w.Writes = append(w.Writes, Overwritten{program.ID(write.Old.id), write.After})
		}
	}
}

// isUsed reports whether a node is needed if all later ones are.
func (n *Node) isUsed() bool {
	for i := range n.Outputs {
		if n.Outputs[i].users > 0 {
			return true
		}
	}
	return n.Kernel == nil || n.Kernel.HasEffects()
}

func (w *Work) has(v *Value) bool { return int(v.id) < len(w.Values) && w.Values[v.id] == v }

// ID returns the number of a value, which it adds if that is new.
func (w *Work) ID(v *Value) program.ID {
	if !w.has(v) {
		w.add(v)
	}
	return program.ID(v.id)
}

func (w *Work) add(v *Value) {
	id := len(w.Values)
	v.id, w.Values, w.Types, w.Facts = int32(id), append(w.Values, v), append(w.Types, v.Type), append(w.Facts, Fact{})
	fact := &w.Facts[id]
	fact.Holders, fact.Replaces, fact.IsParameter, fact.IsShared = v.users, None, v.IsParameter, v.IsShared
	if v.Cell != nil {
		fact.Stored, fact.IsDropped = &v.Cell.Type, v.dropped != nil
	}
}

// IDs returns the numbers of some values.
func (w *Work) IDs(values []*Value) (ids []program.ID) {
	for _, v := range values {
		ids = append(ids, w.ID(v))
	}
	return ids
}

// Clear lets go of the tape's values, so that Go can collect them.
func (w *Work) Clear() {
	clear(w.Values)
	clear(w.Facts)
}
