package dispatch

import (
	"fmt"
	"reflect"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/memo"
)

const maxSignatures = 1 << 14

// tiers knows the ops, and what serves each of their signatures: a rule, a decomposition or the CPU.
type tiers struct {
	ops       []*op
	ids       map[string]int
	lowerings memo.Table[lowering]
	// verifies has every hit built anew and compared.
	verifies        bool
	forbidsFallback bool
	warned          map[string]bool
	// wanted and key are reused from call to call.
	wanted call
	key    []byte
}

// op is an operator that the shim has defined, with what has been learnt about it.
type op struct {
	*aten.Op
	undecomposable bool
}

func newTiers(verifies, forbidsFallback bool) tiers {
	return tiers{
		ids: map[string]int{}, lowerings: memo.New[lowering](maxSignatures, nil), warned: map[string]bool{},
		verifies: verifies, forbidsFallback: forbidsFallback,
	}
}

// define replies with an op's id. Each thread of the shim asks once, and all get the same one.
func (t *tiers) define(schema string, reply *Reply) error {
	if _, known := t.ids[schema]; !known {
		parsed, err := aten.ParseOp(schema)
		if err != nil {
			return err
		}
		parsed.ID = len(t.ops)
		t.ids[schema], t.ops = parsed.ID, append(t.ops, &op{Op: parsed})
	}
	reply.add(t.ids[schema])
	return nil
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

// call is what a lowering is remembered under.
type call struct {
	from source
	aten.Signature
	// overlaps belongs to a probe.
	overlaps []overlap
}

var calls canon.Encoder[call]

// keyOf returns the memo's key for a call, and leaves the call in t.wanted. Both last until the next use.
func (t *tiers) keyOf(from source, args aten.Args, overlaps []overlap) []byte {
	t.wanted.from, t.wanted.overlaps = from, overlaps
	t.wanted.Take(args, from == byTrace || args.Op.Rule == nil)
	t.key = calls.Append(t.key[:0], &t.wanted)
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
			in.reply.Status = Rejected
			in.reply.add(len(args.Measured), aten.BoolArg(l.refusal.Panicked).Int)
			in.reply.addText(reason)
			return nil
		}
	}
	if in.mayTrace(args) {
		switch l, known := in.tiers.lowerings.Get(in.tiers.keyOf(byTrace, args, nil)); {
		case !known || in.tiers.verifies && !in.Traced:
			in.reply.Status = NeedsTrace
			return nil
		case l.template != nil:
			return l.template
		case l.refusal.Reason != "":
			reason += ", and its decomposition failed: " + l.refusal.Reason
		}
	}
	in.reply.Status = NeedsCPU
	in.reply.addText(reason)
	return nil
}

// fallBack counts a run of PyTorch's CPU kernel, or forbids it. The first for an op gets a warning.
func (e *Engine) fallBack(request *Request, reason string, reply *Reply) error {
	o := e.tiers.ops[request.Op]
	if request.Trace != 0 {
		return fmt.Errorf("it needs %s, which cannot run on tpu", o.Name)
	}
	if e.tiers.forbidsFallback {
		return fault.New(fault.NotImplemented, "%s cannot run on tpu (%s), and TORCH_TPU_FALLBACK=error forbids PyTorch's CPU kernel", o.Name, reason)
	}
	e.runtime.Counters.Ops++
	e.runtime.Counters.CountFallback(o.Name)
	e.observers.waitedBefore = e.observers.waited.Load()
	if !e.tiers.warned[o.Name] {
		e.tiers.warned[o.Name] = true
		warning := fmt.Sprintf("%s cannot run on tpu (%s), so it falls back to PyTorch's CPU kernel, which is slow. "+
			"Set TORCH_TPU_FALLBACK=error to forbid this.", o.Name, reason)
		reply.Warning = &warning
	}
	return nil
}

func (e *Engine) endFallBack(request *Request, reason string, nanoseconds int) {
	var cost explain.Cost
	cost.Store(max(int64(nanoseconds)-(e.observers.waited.Load()-e.observers.waitedBefore), 0))
	e.observers.report(explain.Event{Kind: explain.Fallback, Site: request.Site, Cause: e.tiers.ops[request.Op].Name + ": " + reason}, &cost)
}
