package graph

import "slices"

// node is one pending call of a kernel.
type node struct {
	kernel   *Kernel
	operands []*Value
	numbers  []uint64
	outputs  []Value
	dead     bool
}

// Recorder holds the pending work of one device, or of one trace.
type Recorder struct {
	nodes  []node
	cutter cutter
	// heldBytes is the device memory that only pending work keeps alive.
	heldBytes int
}

// Record adds a call of a kernel, with the bits of its numbers in the order of its parameters.
// Outputs that nobody has retained by the end of the op are never computed.
func (r *Recorder) Record(kernel *Kernel, operands []*Value, numbers []uint64) []Value {
	outputs := make([]Value, len(kernel.Outputs))
	for i, t := range kernel.Outputs {
		outputs[i].Type = t
	}
	for _, operand := range operands {
		operand.Retain()
	}
	r.nodes = append(r.nodes, node{kernel: kernel, operands: slices.Clone(operands), numbers: slices.Clone(numbers), outputs: outputs})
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

// EndOp marks the end of an op, which is the only place for a cut. It returns a launch if one is due.
func (r *Recorder) EndOp(op OpKind) *Launch {
	if len(r.nodes) > maxPendingKernels || r.heldBytes > maxHeldBytes {
		return r.Flush()
	}
	if count, due := r.cutter.add(op, len(r.nodes)); due {
		return r.cut(count)
	}
	return nil
}

// Flush cuts all pending work. It returns nil if none of it needs to run.
func (r *Recorder) Flush() *Launch {
	r.cutter.reset()
	return r.cut(len(r.nodes))
}

// dropDead marks the nodes that nothing needs. A check is needed even when its op's result is not.
func (r *Recorder) dropDead() {
	for i := len(r.nodes) - 1; i >= 0; i-- {
		n := &r.nodes[i]
		needed := len(n.kernel.Checks) > 0
		for j := range n.outputs {
			needed = needed || n.outputs[j].users > 0
		}
		if !needed && !n.dead {
			n.dead = true
			n.releaseOperands()
		}
	}
}

func (n *node) releaseOperands() {
	for _, operand := range n.operands {
		operand.Release()
	}
}

// cut turns the first count nodes into a launch.
func (r *Recorder) cut(count int) *Launch {
	r.dropDead()
	launch := newLaunch(r.nodes[:count])
	r.nodes = slices.Delete(r.nodes, 0, count)
	r.heldBytes = 0
	return launch
}
