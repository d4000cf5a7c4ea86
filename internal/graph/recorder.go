package graph

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

const (
	// One foreach op records a kernel for each tensor, so kernels need a bound of their own.
	maxPendingKernels = 1 << 14
	maxHeldBytes      = 1 << 30
)

// Caller says where a call came from.
type Caller struct {
	// Site is Python's id for the user's line. It is zero unless a report is being collected.
	Site int
	// Thread is PyTorch's id for the thread. In a backward pass it is that of the forward op.
	Thread     int
	InBackward bool
}

// node is one pending call of a kernel.
type node struct {
	kernel   *Kernel
	operands []*Value
	numbers  []uint64
	outputs  []Value
	scope    string
	site     int32
	call     Position
	// mayFail says of each check whether the bounds of its operands leave room for a failure. The cut sets it.
	mayFail []bool
	dead    bool
	// inList marks the work of a foreach op.
	inList bool
}

// Recorder holds the pending work of one device, or of one trace.
type Recorder struct {
	// Shaper, if set, may have programs run padded.
	Shaper Shaper
	// Submit is shown each launch as it is cut, and Issue each batch in the order in which they must run. Issue reports
	// whether it will End the batch. Neither may panic. A trace and a capture have neither.
	Submit func(*Launch)
	Issue  func(*Batch) bool
	// MemoryLimit is that of the device, in bytes.
	MemoryLimit int
	// Caller is behind the ops recorded from now on. Enter sets it.
	Caller Caller
	// Scope goes before the names of the ops recorded from now on, and Options to the compiler.
	Scope   string
	Options map[string]string
	Memory  Memory
	// IsTentative goes to the launches cut from now on.
	IsTentative bool
	// Verifies has each program that is recognised built anew and compared.
	Verifies bool

	// sequence is the present thread's, and parked holds those of other threads that have work pending.
	sequence
	parked []sequence
	cuts   int
	// journals has one for each thread that has calls which are not known to stand.
	journals map[int32]*journal
	// collectivesLeft counts those of a step or a replay that the present cut has yet to launch.
	collectivesLeft int

	operands slab[*Value]
	numbers  slab[uint64]
	values   slab[Value]
	repeats  repeats
	// paddedUploads holds the kinds of upload that a program has wanted padded.
	paddedUploads map[uploadKind]bool

	// These are reused from launch to launch.
	inputs, outputs []*Value
	doubts          []Position
	packed          []byte
	dropped         [][]Value
	ordered         []node
}

// slab hands out short lists, with one allocation for many of them.
type slab[T any] struct {
	items []T
	used  int
}

// take returns count zero items. Any of them keeps alive the whole allocation, of at least chunk items.
func (s *slab[T]) take(count, chunk int) []T {
	if count > len(s.items)-s.used {
		s.items, s.used = make([]T, max(count, chunk)), 0
	}
	s.used += count
	return s.items[s.used-count : s.used : s.used]
}

func (s *slab[T]) clone(items []T) []T {
	copied := s.take(len(items), 256)
	copy(copied, items)
	return copied
}

// Adopt returns a value that is already on the device. The caller sets its cell's buffer.
func (r *Recorder) Adopt(t hlo.Type) *Value {
	defer r.Memory.notePeak()
	return &Value{Type: t, cell: r.Memory.newCell(t)}
}

// Record adds a call of a kernel, with the bits of its numbers in the order of its parameters.
// Outputs that nobody has retained by the end of the op are never computed.
func (r *Recorder) Record(kernel *Kernel, operands []*Value, numbers []uint64) []Value {
	isWeight := len(operands) > 0
	for _, operand := range operands {
		operand.Retain()
		isWeight = isWeight && operand.IsWeight
	}
	if len(r.parked) > 0 {
		for _, operand := range operands {
			r.claim(operand)
		}
		// Other ranks must see the collectives in the order of their calls.
		r.flushParked(func(*sequence) bool { return kernel.Collective != nil })
	}
	// A value may last as long as its tensor, so its chunk is small.
	outputs, now := r.values.take(len(kernel.Outputs), 32), r.now()
	for i := range outputs {
		outputs[i].Type, outputs[i].IsWeight, outputs[i].thread, outputs[i].made = kernel.Outputs[i], isWeight, r.thread, now
	}
	for _, a := range kernel.Appends {
		outputs[a.Result].replaces = operands[a.Param]
	}
	r.nodes = append(r.nodes, node{})
	n := &r.nodes[len(r.nodes)-1]
	n.kernel, n.operands, n.numbers, n.outputs = kernel, r.operands.clone(operands), r.numbers.clone(numbers), outputs
	n.scope, n.site, n.call = r.Scope, int32(r.Caller.Site), now.at
	if r.Caller.InBackward && now.span != nil {
		r.journal.lastBackward = now.at
	}
	return outputs
}

// Replace moves a storage's hold from one value to the next. Either may be nil.
func (r *Recorder) Replace(old, next *Value) {
	if next != nil {
		next.Retain()
	}
	if old == nil {
		return
	}
	if next != nil && next.cell == nil && next != old {
		next.replaces = old
	} else if old.cell != nil && old.users > 1 {
		r.heldBytes += old.Type.Bytes()
	}
	old.Release()
}

// EndOp marks the end of an op, which is the only place for a cut, and makes one if it is due.
func (r *Recorder) EndOp(op OpKind) {
	if op.onLists {
		for i := r.cutter.end; i < len(r.nodes); i++ {
			r.nodes[i].inList = true
		}
	}
	// A model's first op often has the name of a layer's last, but other operands.
	for i := r.cutter.end; i < len(r.nodes) && !op.onLists; i++ {
		op.hash = op.hash*31 + r.nodes[i].kernel.form
	}
	r.cutter.add(op, len(r.nodes))
	r.own().calls++
	switch {
	case len(r.nodes) > maxPendingKernels, len(r.nodes) == 0 && len(r.journal.uncut) > 0:
		r.Flush()
	case len(r.cutter.marks) >= windowOps || r.heldBytes > maxHeldBytes && len(r.nodes) > 0:
		r.dropDead()
		r.cutAt(false, r.cutter.next())
	}
	if len(r.parked) > 0 {
		r.flushStale()
	}
}

// Flush cuts all the pending work of the present thread.
func (r *Recorder) Flush() {
	r.dropDead()
	for len(r.nodes) > 0 {
		r.cutter.add(OpKind{}, len(r.nodes))
		r.cutAt(false, r.cutter.nextOfLast())
	}
	if r.journal != nil && len(r.journal.uncut) > 0 {
		r.cutAt(false, 0)
	}
	r.cutter.reset()
}

// FlushAt is Flush for when only one call is pending, with cuts of the caller's choice. Each is the position of a pending
// kernel, in rising order.
func (r *Recorder) FlushAt(cuts []int) {
	r.dropDead()
	r.cutAt(true, append(slices.Clip(cuts), len(r.nodes))...)
	r.cutter.reset()
}

// HasChecks reports whether any pending kernel of the present thread checks its data.
func (r *Recorder) HasChecks() bool { return r.sequence.hasChecks() }

// HasAnyChecks reports whether a pending kernel of any thread checks its data.
func (r *Recorder) HasAnyChecks() bool {
	return r.HasChecks() || slices.ContainsFunc(r.parked, sequence.hasChecks)
}

func (s sequence) hasChecks() bool {
	return slices.ContainsFunc(s.nodes, func(n node) bool { return len(n.kernel.Checks) > 0 })
}

// dropDead marks the nodes that nothing needs.
func (r *Recorder) dropDead() {
	if r.Submit != nil {
		r.own().dropFreed()
	}
	for i := len(r.nodes) - 1; i >= 0; i-- {
		n := &r.nodes[i]
		needed := n.kernel.isNeeded()
		for j := range n.outputs {
			needed = needed || n.outputs[j].users > 0
		}
		if !needed && !n.dead {
			n.dead = true
			for _, operand := range n.operands {
				operand.Release()
			}
		}
	}
}

func withoutDead(nodes []node) []node {
	// slices.DeleteFunc would copy every node to test it.
	kept := 0
	for i := range nodes {
		if nodes[i].dead {
			continue
		}
		if kept < i {
			nodes[kept] = nodes[i]
		}
		kept++
	}
	clear(nodes[kept:])
	return nodes[:kept]
}
