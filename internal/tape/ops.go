package tape

import "torchtpu-go/internal/kernel"

// OpKind is what a schedule knows about an op. It leaves out sizes and numbers.
type OpKind struct {
	Hash uint64
	// IsHeavy marks matmuls and convolutions. XLA fuses little into them, so a cut before one is cheap.
	IsHeavy bool
	// IsOnLists marks foreach ops.
	IsOnLists bool
}

// NewOpKind returns the same kind for the same name in every process.
func NewOpKind(name string, isHeavy, isOnLists bool) OpKind {
	return OpKind{kernel.Hash(name), isHeavy, isOnLists}
}

// Op is the nodes of one call from PyTorch. A run of foreach ops counts as one.
type Op struct {
	OpKind
	// Context is a hash of this op and the seven before it.
	Context uint64
	// End counts the pending nodes up to its last, and Step is the one in which it was called.
	End, Step int
}

// EndOp marks the end of an op, which is the only place for an eager cut.
func (t *Tape) EndOp(kind OpKind) {
	t.Calls++
	t.closeOp(kind, !kind.IsOnLists, t.Steps.Now())
}

// Close makes an op of any nodes that are not yet part of one, since all that is pending is about to be cut.
func (t *Thread) Close(step int) { t.closeOp(OpKind{}, false, step) }

func (t *Thread) closeOp(kind OpKind, addsKernels bool, step int) {
	begin, last := 0, &Op{}
	if len(t.Ops) > 0 {
		last = &t.Ops[len(t.Ops)-1]
		begin = last.End
	}
	switch {
	case begin == len(t.Nodes):
	case kind.IsOnLists && last.IsOnLists:
		last.End = len(t.Nodes)
	default:
		// A model's first op often has the name of a layer's last, but other operands.
		for i := begin; addsKernels && i < len(t.Nodes); i++ {
			kind.Hash = kind.Hash*31 + t.Nodes[i].Kernel.Kind
		}
		t.context = t.context<<8 ^ kind.Hash
		t.Ops = append(t.Ops, Op{kind, t.context, len(t.Nodes), step})
	}
}

// Restart makes the next cuts independent of the ops so far, which have all been cut.
func (t *Thread) Restart() { t.Repeat, t.context = nil, 0 }
