package ops

import (
	"reflect"
	"strings"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/wire"
)

const maxSignatures = 1 << 14

// tiers knows the ops, and what serves each of their signatures: a rule, a decomposition or the CPU.
type tiers struct {
	ops       []*op
	ids       map[string]int
	lowerings memo.Table[lowering]
	// verifies has every hit built anew and compared.
	verifies bool
	// wanted and key are reused from call to call.
	wanted signature
	key    []byte
}

// op is an operator that the shim has defined, with what has been learnt about it.
type op struct {
	*aten.Op
	undecomposable bool
	// endsInWeight marks a matmul or a convolution, whose last tensor is as a rule a weight or a bias, even in a frozen model.
	endsInWeight bool
}

// Define replies with an op's id. Each thread of the shim asks once, and all get the same one.
func (t *tiers) Define(schema string, reply *wire.Reply) error {
	if _, known := t.ids[schema]; !known {
		parsed, err := aten.ParseOp(schema)
		if err != nil {
			return err
		}
		parsed.ID = len(t.ops)
		t.ids[schema], t.ops = parsed.ID, append(t.ops, &op{Op: parsed, endsInWeight: parsed.Kind.IsHeavy && !strings.Contains(parsed.Name, "attention")})
	}
	reply.Add(t.ids[schema])
	reply.AddBool(t.ops[t.ids[schema]].HeedsPrecision())
	return nil
}

// Name returns that of the op with an id.
func (t *tiers) Name(op int) string { return t.ops[op].Name }

// Kinds returns the kind of each op by its name.
func (t *tiers) Kinds() map[string]tape.OpKind {
	kinds := map[string]tape.OpKind{}
	for _, o := range t.ops {
		kinds[o.Name] = o.Kind
	}
	return kinds
}

// lowering is what became of one signature.
type lowering struct {
	template *aten.Template
	refusal  *aten.Refusal
	// function is the number of the Python function that it was built from, or zero.
	function int
}

// source says where a lowering comes from.
type source byte

const (
	byRule source = iota
	byMeasure
	byTrace
	// byProbe marks the overlaps that PyTorch allows. Its lowerings are empty.
	byProbe
)

// signature is what a lowering is remembered under.
type signature struct {
	from source
	aten.Signature
	// overlaps belongs to a probe.
	overlaps []overlap
}

var signatures canon.Encoder[signature]

// keyOf returns the memo's key for a call, and leaves the call in t.wanted. Both last until the next use.
func (t *tiers) keyOf(from source, args aten.Args, overlaps []overlap) []byte {
	t.wanted.from, t.wanted.overlaps = from, overlaps
	t.wanted.Take(args, from == byTrace || args.Op.Rule == nil)
	t.key = signatures.Append(t.key[:0], &t.wanted)
	return t.key
}

// verify panics unless a remembered lowering does for a call what a new one does.
func (l lowering) verify(fresh lowering, args aten.Args) {
	if !reflect.DeepEqual(l.refusal, fresh.refusal) || l.template != nil && !l.template.Matches(fresh.template, args) {
		panic(fault.Stale("kernel for %s", args.Op.Name))
	}
}

// lowered runs the op's rule or its measuring part, once for each signature.
func (t *tiers) lowered(from source, args aten.Args) lowering {
	l, known := t.lowerings.Get(t.keyOf(from, args, nil))
	if !known || t.verifies {
		lower := aten.Lower
		if from == byMeasure {
			lower = aten.LowerMeasure
		}
		fresh := lowering{function: functionOf(args)}
		fresh.template, fresh.refusal = lower(t.wanted.Signature)
		if known {
			l.verify(fresh, args)
		} else {
			l = fresh
			t.lowerings.Put(t.key, l)
		}
	}
	if l.template != nil {
		if refusal := l.template.Admit(args); refusal != nil {
			return lowering{refusal: refusal}
		}
	}
	return l
}

// choose returns the template of the op's rule, or else of its decomposition. With neither, it tells
// the shim how to go on, and why.
func (in *invocation) choose(args aten.Args) *aten.Template {
	reason := "it has no Go rule"
	if in.op.Rule != nil {
		l := in.ruled(0, args)
		if l.template != nil {
			return l.template
		}
		reason = l.refusal.Reason
		if l.refusal.Invalid {
			in.reply.Status = abi.Rejected
			in.reply.Add(len(args.Measured), aten.BoolArg(l.refusal.Panicked).Int)
			in.reply.AddText(reason)
			return nil
		}
	}
	if in.mayTrace(args) {
		switch l, known := in.lowerings.Get(in.keyOf(byTrace, args, nil)); {
		case !known || in.verifies && !in.Traced:
			in.reply.Status = abi.NeedsTrace
			return nil
		case l.template != nil:
			return l.template
		case l.refusal.Reason != "":
			reason += ", and its decomposition failed: " + l.refusal.Reason
		}
	}
	in.reply.Status = abi.NeedsCPU
	in.reply.AddText(reason)
	return nil
}
