package dispatch

import (
	"errors"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/tensor"
)

// trace is one run of a PyTorch decomposition on stand-in tensors. The ops that it calls are recorded
// apart, and fused into the template that serves the signature from then on.
type trace struct {
	graph.Trace
	op     *op
	parent *trace
	key    []byte
	// isDynamic marks a captured graph whose sizes may change.
	isDynamic bool
	// operands are the arguments that have elements, and written the stand-ins that the op may change.
	operands []aten.Place
	written  []standIn
	// generator takes the draws of the trace, so that the user's does not advance.
	generator device.Generator
}

type standIn struct {
	place aten.Place
	view  tensor.View
}

var errUntraceable = errors.New("it reads values on the host")

// mayTrace reports whether a decomposition could serve the call.
func (in *invocation) mayTrace(args aten.Args) bool {
	ok := !in.op.undecomposable || in.verifies
	// Some decompositions end in the op that they began with.
	for t := in.traces[in.Trace]; t != nil; t = t.parent {
		ok = ok && t.op.Family() != in.op.Family()
	}
	args.Each(func(place aten.Place, arg *aten.Arg) {
		ok = ok && arg.Kind != aten.Opaque && arg.Kind != aten.Foreign && !(in.op.Params[place.Arg].Written && arg.View.Repeats())
	})
	return ok
}

// beginTrace replies with the trace's id, and a stand-in for each tensor on the device.
func (e *Engine) beginTrace(request *Request, reply *Reply) {
	t := &trace{op: e.ops[request.Op], parent: e.traces[request.Trace]}
	args := e.argsOf(request)
	t.key = slices.Clone(e.keyOf(byTrace, args, nil))
	t.isDynamic = t.op.IsGraph() && args.Get("dynamic").Int != 0
	e.lastTrace++
	e.traces[e.lastTrace] = t
	reply.add(e.lastTrace)
	args.Each(func(place aten.Place, arg *aten.Arg) {
		if arg.Kind != aten.Tensor {
			return
		}
		original := arg.View.Clone()
		view := e.newTensor(&t.Recorder, original.Type(), aten.StridesLike(&original), reply)
		if !view.IsEmpty() {
			t.operands = append(t.operands, place)
			e.accessor.Write(&view, t.Input(view.Type()))
		}
		if t.op.Params[place.Arg].Written {
			t.written = append(t.written, standIn{place, view})
		}
	})
}

func (e *Engine) takeTrace(request *Request) *trace {
	t := e.traces[request.Trace]
	delete(e.traces, request.Trace)
	return t
}

// remember keeps the outcome of a trace for its signature.
func (e *Engine) remember(t *trace, fresh lowering) {
	if l, known := e.lowerings.Get(t.key); known && e.verifies {
		// The words of Python's exception may differ from run to run.
		if l.refusal != nil && fresh.refusal != nil {
			return
		}
		l.verify(fresh, aten.Args{Op: t.op.Op})
	}
	e.lowerings.Put(t.key, fresh)
}

// abandonTrace ends a trace with no result. A refusal leaves the signature to the CPU, and one with no
// reason says that the op has no decomposition at all. Any other end, such as Ctrl-C, says nothing
// about the signature, and so is not remembered.
func (e *Engine) abandonTrace(request *Request, isRefusal bool, reason string) {
	if t := e.takeTrace(request); isRefusal {
		t.op.undecomposable = reason == ""
		e.remember(t, lowering{refusal: &aten.Refusal{Reason: reason}})
	}
}

// endTrace turns the decomposition's results into the signature's template, if they can be replayed.
func (e *Engine) endTrace(request *Request, results []aten.Arg) {
	t := e.takeTrace(request)
	if t.op.ReturnsList() {
		results = results[0].Items
	}
	var outputs []aten.Output
	var computed []*graph.Value
	add := func(output aten.Output, v tensor.View) {
		output.Type, output.Strides = v.Type(), aten.StridesLike(&v)
		if outputs = append(outputs, output); output.IsComputed() {
			computed = append(computed, e.accessor.Read(&v))
		}
	}
	for i := range results {
		output := aten.Output{Into: t.op.Destination(i), Returned: true}
		switch result := &results[i]; {
		case result.Kind == aten.Tensor && result.View.Storage.Recorder == &t.Recorder:
			add(output, result.View.Clone())
		case output.Into == nil && (result.Kind == aten.None || t.op.Returns[0] == "bool" && result.Kind == aten.Bool):
			output.Constant = *result
			outputs = append(outputs, output)
		default:
			e.remember(t, lowering{refusal: &aten.Refusal{Reason: "a result is no tensor on the device"}})
			return
		}
	}
	for _, s := range t.written {
		if !slices.ContainsFunc(outputs, func(o aten.Output) bool { return o.Into != nil && *o.Into == s.place }) {
			add(aten.Output{Into: &s.place}, s.view)
		}
	}
	kernel, kept := t.Fuse(t.op.Name, computed, t.isDynamic)
	e.remember(t, lowering{template: aten.Traced(kernel, t.operands, outputs, kept)})
}
