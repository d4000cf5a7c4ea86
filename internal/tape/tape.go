// Package tape records calls of kernels on immutable values, and owns the step. It only appends. What becomes of the
// record is for package schedule to say.
//
// All of it needs the recording lock. Only Cells and Spans cross to other goroutines.
package tape

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
)

// Caller says where a call came from.
type Caller struct {
	// Site is Python's id for the user's line. It is zero unless a report is being collected.
	Site int
	// Thread is PyTorch's id for the thread. In a backward pass it is that of the forward op.
	Thread                      int
	InBackward, IsDeterministic bool
}

// Node is one pending call of a kernel.
type Node struct {
	program.Call
	Operands []*Value
	Outputs  []Value
	Site     int32
	At       Position
	// MayFail says of each check whether the bounds of its operands leave room for a failure.
	MayFail []bool
}

// Storage is the memory behind a tensor, as far as a write needs to know.
type Storage interface {
	// Bytes is zero once the storage has been freed.
	Bytes() int
	Value() *Value
	// Restore stores a value, which may be nil, without that counting as a write.
	Restore(*Value)
}

// Write is one change of a storage. While it is on a tape, it retains the old value.
type Write struct {
	Storage Storage
	// Old is nil if the storage had never been written.
	Old, Next *Value
	// Since is the call that made Old, or else the storage, and At is that of the write.
	Since Stamp
	At    Position
	// After counts the pending nodes that come before the write.
	After int
	// KeepsOld says that Old must outlast the write's launch, since the write may be undone after that.
	KeepsOld bool
}

// Thread is the pending work of one thread. Threads take turns at random, so ops recorded in the order of their arrival
// would never repeat. Values never change, so threads may be cut in any order, provided that none uses a value
// that is pending on another.
type Thread struct {
	ID     int
	Nodes  []Node
	Ops    []Op
	Writes []Write
	// Span is nil on the tape of a trace or a capture, whose work is no call yet.
	Span *Span
	// Calls counts those that have ended. LastForward and LastBackward are the last that came from such a pass, and LastWrite
	// the last that replaced the value of an earlier one.
	Calls, LastForward, LastBackward, LastWrite Position
	// Transaction is the position that all calls share for now, or zero.
	Transaction Position
	// InForward says that autograd has recorded a use of a parameter since the last backward pass.
	InForward bool
	// HeldBytes is the device memory that only pending work keeps alive.
	HeldBytes int
	// Repeat holds the kinds of the ops before the last cut, if those were a repeat.
	Repeat []uint64
	// bounded counts the nodes whose checks have been held against their bounds.
	bounded int
	// context mixes the kinds of the last eight ops: each is shifted out after that many.
	context uint64
}

// Tape takes the work of one device, or of one trace or capture.
type Tape struct {
	// Thread is that of the present caller.
	*Thread
	Caller Caller
	// Scope goes before the names of the ops recorded from now on.
	Scope  string
	Memory Memory
	Steps  *Steps
	// Claim is to cut the work of another thread, since one of its values is about to be used.
	Claim func(*Thread)

	operands slab[*Value]
	numbers  slab[uint64]
	values   slab[Value]
}

// New returns a tape with one thread, on which nothing runs.
func New() *Tape { return &Tape{Thread: &Thread{}, Steps: &Steps{}} }

// slab hands out short lists, with one allocation for many of them.
type slab[T any] struct{ items []T }

// take returns count zero items. Any of them keeps alive the whole allocation, of at least chunk items.
func (s *slab[T]) take(count, chunk int) (taken []T) {
	if count > len(s.items) {
		s.items = make([]T, max(count, chunk))
	}
	taken, s.items = s.items[:count:count], s.items[count:]
	return taken
}

func (s *slab[T]) clone(items []T) []T { return append(s.take(len(items), 256)[:0], items...) }

// Now returns the present call.
func (t *Thread) Now() Stamp {
	if t.Span == nil {
		return Stamp{}
	}
	return Stamp{t.Span, cmp.Or(t.Transaction, t.Calls+1)}
}

// Birth returns the stamp of a storage which is made now. It is void if the call before it is.
func (t *Thread) Birth() Stamp {
	born := t.Now()
	if born.Span != nil && t.Transaction == 0 {
		born.At--
	}
	return born
}

// Record adds a call of a kernel, with the bits of its numbers in the order of its parameters.
// Outputs that nobody has retained by the end of the op are never computed.
func (t *Tape) Record(k *kernel.Kernel, operands []*Value, numbers []uint64) []Value {
	isGathered := len(operands) > 0
	for _, operand := range operands {
		operand.Retain()
		operand.isUsedInBackward, isGathered = t.Caller.InBackward, isGathered && operand.isGathered
	}
	if k.Collective != nil && len(operands) > 0 && len(k.Outputs) > 0 {
		isGathered = k.Outputs[0].Bytes() > operands[0].Type.Bytes()
	}
	for _, operand := range operands {
		t.ClaimValue(operand)
	}
	for _, a := range k.Appends {
		if !t.Caller.InBackward && t.Transaction == 0 {
			t.Steps.appendTo(operands[a.Param])
		}
	}
	// A value may last as long as its tensor, so its chunk is small.
	outputs, now := t.values.take(len(k.Outputs), 32), t.Now()
	for i := range outputs {
		v := &outputs[i]
		v.Type, v.Made, v.born, v.pendingOn, v.isGathered = k.Outputs[i], now, t.Steps.clock, t.Thread, isGathered
	}
	for _, a := range k.Appends {
		outputs[a.Result].Replaces, outputs[a.Result].isAppended = operands[a.Param], true
	}
	for _, a := range k.Aliases {
		outputs[a.Result].Replaces = operands[a.Param]
	}
	t.Nodes = append(t.Nodes, Node{})
	n := t.Last()
	n.Kernel, n.Operands, n.Numbers, n.Outputs = k, t.operands.clone(operands), t.numbers.clone(numbers), outputs
	n.Scope, n.Site, n.At = t.Scope, int32(t.Caller.Site), now.At
	if t.Caller.InBackward {
		t.LastBackward = now.At
	} else if t.InForward && t.Transaction == 0 {
		t.LastForward = now.At
	}
	return outputs
}

// IsInPass reports whether the present call belongs to a forward or a backward pass.
func (t *Tape) IsInPass() bool { return (t.InForward || t.Caller.InBackward) && t.Transaction == 0 }

// FusibleBytes sums the results in storages that are pending, and may never be stored.
func (t *Thread) FusibleBytes() (bytes int) {
	for i := range t.Nodes {
		for j := range t.Nodes[i].Outputs {
			if n := &t.Nodes[i]; n.Outputs[j].storages > 0 && n.Kernel != nil && n.Kernel.MayFuse() {
				bytes += n.Outputs[j].Type.Bytes()
			}
		}
	}
	return bytes
}

// Adopt returns the value of a cell that the host has filled, as a result of the given call.
func (t *Tape) Adopt(c *Cell, made Stamp) *Value {
	v := &Value{Type: c.Type, Made: made, born: t.Steps.clock, isUpload: true}
	t.Memory.Occupy(v, c)
	t.Memory.NotePeak()
	return v
}

// Last returns the latest node.
func (t *Thread) Last() *Node { return &t.Nodes[len(t.Nodes)-1] }

// ClaimValue has a value cut if it is pending on another thread.
func (t *Tape) ClaimValue(v *Value) {
	if v.pendingOn != nil && v.pendingOn != t.Thread {
		t.Claim(v.pendingOn)
	}
}

// RecordChain adds a call of each link, and returns the chain's outputs. redraw takes the number that the chain
// holds in the place of a random key, and gives the key.
func (t *Tape) RecordChain(c *program.Chain, inputs []*Value, redraw func(uint64) uint64) []*Value {
	values := append(make([]*Value, 0, len(c.Types)), inputs...)
	var operands []*Value
	var numbers []uint64
	for _, link := range c.Nodes {
		operands, numbers = operands[:0], append(numbers[:0], link.Numbers...)
		for _, id := range link.Operands {
			operands = append(operands, values[id])
		}
		for i, role := range link.Kernel.Roles[len(operands):] {
			if role == kernel.RandomKey {
				numbers[i] = redraw(numbers[i])
			}
		}
		outputs := t.Record(link.Kernel, operands, numbers)
		t.Last().Group, t.Last().BeginsProgram = link.Group, link.BeginsProgram
		for i := range outputs {
			values = append(values, &outputs[i])
		}
	}
	results := make([]*Value, len(c.Outputs))
	for i, id := range c.Outputs {
		results[i] = values[id]
	}
	return results
}

// Overwrite is Replace for a write that may have to be undone. born is the stamp of a storage with no value yet.
func (t *Tape) Overwrite(s Storage, old, next *Value, born Stamp) {
	now, since := t.Now(), born
	if old != nil {
		since = old.Made
	}
	if now.Span != nil && next != old {
		next.isWritten = since != now || old != nil && old.isWritten
		if since != now {
			if old != nil {
				old.Retain()
				old.isOverwritten = true
			}
			t.LastWrite = now.At
			t.Writes = append(t.Writes, Write{Storage: s, Old: old, Next: next, Since: since, At: now.At, After: len(t.Nodes)})
		}
	}
	t.Replace(old, next)
}

// Replace moves a storage's hold from one value to the next. Either may be nil.
func (t *Tape) Replace(old, next *Value) {
	if next != nil {
		next.Retain()
		next.storages++
	}
	if old == nil {
		return
	}
	old.storages--
	if next != nil && next.Cell == nil && next != old {
		next.Replaces = old
	} else if old.Cell != nil && old.users > 1 {
		t.HeldBytes += old.Type.Bytes()
	}
	old.Release()
}

// MayBeUndone reports whether a storage's value is a write of another thread, which is yet to be awaited.
func (t *Tape) MayBeUndone(v *Value) bool {
	return v.isWritten && v.Made.Span != nil && v.Made.At > v.Made.Span.Awaited && v.Made.Span != t.Span
}

// HasChecks reports whether any pending kernel checks its data.
func (t *Thread) HasChecks() bool {
	return slices.ContainsFunc(t.Nodes, func(n Node) bool { return n.Kernel != nil && len(n.Kernel.Checks) > 0 })
}

// Unbounded returns the nodes that have been added since it was last called.
func (t *Thread) Unbounded() (nodes []Node) {
	nodes, t.bounded = t.Nodes[t.bounded:], len(t.Nodes)
	return nodes
}

// Drop gives up a node, since nothing needs it or since it has been launched.
func (n *Node) Drop() {
	for _, operand := range n.Operands {
		operand.Release()
	}
	// A value shares its chunk with others. If it kept what it replaced, chunks would form an endless chain.
	for i := range n.Outputs {
		n.Outputs[i].Replaces, n.Outputs[i].pendingOn = nil, nil
	}
	n.Kernel, n.Operands = nil, nil
}

// Remove takes away the first nodes, which have all been dropped, with their ops.
func (t *Thread) Remove(count int) {
	t.Nodes, t.HeldBytes, t.bounded = slices.Delete(t.Nodes, 0, count), 0, max(t.bounded-count, 0)
	taken := 0
	for i := range t.Ops {
		if t.Ops[i].End -= count; t.Ops[i].End <= 0 {
			taken++
		}
	}
	t.Ops = slices.Delete(t.Ops, 0, taken)
	for i := range t.Writes {
		t.Writes[i].After -= count
	}
}
