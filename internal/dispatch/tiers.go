package dispatch

import (
	"fmt"
	"reflect"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
)

// lowering is what became of one signature.
type lowering struct {
	template *aten.Template
	refusal  *aten.Refusal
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

// keyOf returns the memo's key for a call, and leaves the call in e.wanted. Both last until the next use.
func (e *Engine) keyOf(from source, args aten.Args, overlaps []overlap) []byte {
	e.wanted.from, e.wanted.overlaps = from, overlaps
	e.wanted.Take(args, from == byTrace || args.Op.Rule == nil)
	e.key = calls.Append(e.key[:0], &e.wanted)
	return e.key
}

// verify panics unless a remembered lowering does for a call what a new one does.
func (l lowering) verify(fresh lowering, args aten.Args) {
	if !reflect.DeepEqual(l.refusal, fresh.refusal) || l.template != nil && !l.template.Matches(fresh.template, args) {
		panic(fault.Stale("kernel for %s", args.Op.Name))
	}
}

// lowered runs the op's rule or its measuring part, once for each signature.
func (in *invocation) lowered(from source, args aten.Args) lowering {
	l, known := in.lowerings.Get(in.keyOf(from, args, nil))
	if !known || in.verifies {
		lower := aten.Lower
		if from == byMeasure {
			lower = aten.LowerMeasure
		}
		var fresh lowering
		if fresh.template, fresh.refusal = lower(in.wanted.Signature); known {
			l.verify(fresh, args)
		} else {
			l = fresh
			in.lowerings.Put(in.key, l)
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
		l := in.lowered(byRule, args)
		if l.template != nil {
			return l.template
		}
		if reason = l.refusal.Reason; l.refusal.Invalid {
			in.reply.Status = Rejected
			in.reply.add(len(args.Measured), aten.BoolArg(l.refusal.Panicked).Int)
			in.reply.addText(reason)
			return nil
		}
	}
	if in.mayTrace(args) {
		switch l, known := in.lowerings.Get(in.keyOf(byTrace, args, nil)); {
		case !known || in.verifies && !in.Traced:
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
	o := e.ops[request.Op]
	if request.Trace != 0 {
		return fmt.Errorf("it needs %s, which cannot run on tpu", o.Name)
	}
	if e.forbidsFallback {
		return fault.New(fault.NotImplemented, "%s cannot run on tpu (%s), and TORCH_TPU_FALLBACK=error forbids PyTorch's CPU kernel", o.Name, reason)
	}
	e.runtime.Counters.Ops++
	e.runtime.Counters.CountFallback(o.Name)
	if !e.warned[o.Name] {
		e.warned[o.Name] = true
		warning := fmt.Sprintf("%s cannot run on tpu (%s), so it falls back to PyTorch's CPU kernel, which is slow. "+
			"Set TORCH_TPU_FALLBACK=error to forbid this.", o.Name, reason)
		reply.Warning = &warning
	}
	return nil
}

func (e *Engine) endFallBack(request *Request, reason string, nanoseconds int) {
	var cost explain.Cost
	cost.Store(int64(nanoseconds))
	e.report(explain.Event{Kind: explain.Fallback, Site: request.Site, Cause: e.ops[request.Op].Name + ": " + reason}, &cost)
}
