package dispatch

import (
	"errors"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// trace is one run of a PyTorch decomposition on stand-in tensors. The ops that it calls are recorded
// apart, and fused into the template that serves the signature from then on.
type trace struct {
	graph.Trace
	op     *op
	parent *trace
	key    []byte
	// function is the number of the Python function that is traced, or zero.
	function int
	// The ops within the trace take the precisions in its key, whatever the settings are by then.
	ofMatMuls, ofConvolutions hlo.Precision
	// signature is kept for an op whose rule calls what is traced.
	signature aten.Signature
	// isDynamic marks a callee, or a captured graph, whose numbers and sizes may change.
	isDynamic bool
	// operands are the arguments that have elements, and written the stand-ins that the op may change.
	operands []aten.Place
	written  []standIn
	// generator takes the draws of the trace, so that the user's does not advance.
	generator device.Generator
}

// traceTable holds the traces that have begun and not ended. The id zero stands for none.
type traceTable struct {
	open map[int]*trace
	last int
}

func (table *traceTable) add(t *trace) (id int) {
	table.last++
	table.open[table.last] = t
	return table.last
}

func (table *traceTable) take(id int) *trace {
	t := table.open[id]
	delete(table.open, id)
	return t
}

type standIn struct {
	place aten.Place
	view  tensor.View
}

var errUntraceable = errors.New("it reads values on the host")

// mayTrace reports whether a decomposition could serve the call.
func (in *invocation) mayTrace(args aten.Args) bool {
	ok := !in.op.undecomposable || in.tiers.verifies
	// Some decompositions end in the op that they began with.
	for t := in.traces.open[in.Trace]; t != nil; t = t.parent {
		ok = ok && t.op.Family() != in.op.Family()
	}
	args.Each(func(place aten.Place, arg *aten.Arg) {
		ok = ok && arg.Kind != aten.Opaque && arg.Kind != aten.Foreign && !(in.op.Params[place.Arg].Written && arg.View.Repeats())
	})
	return ok
}

// beginTrace replies with the trace's id, and a stand-in for each tensor on the device.
func (e *Engine) beginTrace(request *Request, reply *Reply) {
	t := &trace{op: e.tiers.ops[request.Op], parent: e.traces.open[request.Trace]}
	args := e.argsOf(request)
	t.key, t.function = slices.Clone(e.tiers.keyOf(byTrace, args, nil)), functionOf(args)
	t.ofMatMuls, t.ofConvolutions = args.Precision, args.ConvolutionPrecision
	t.isDynamic = t.op.IsGraph() && args.Get("dynamic").Int != 0
	var sizes map[string][]int
	if t.op.Caller != nil {
		t.signature, t.isDynamic, sizes = aten.Signature{Args: args.Clone()}, true, t.op.Caller.StandIns(args)
	}
	reply.add(e.traces.add(t))
	args.Each(func(place aten.Place, arg *aten.Arg) {
		if arg.Kind != aten.Tensor {
			return
		}
		original := arg.View.Clone()
		if sizes, ok := sizes[t.op.Params[place.Arg].Name]; ok {
			original.Sizes, original.Strides = sizes, tensor.ContiguousStrides(sizes)
		}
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

// remember keeps the outcome of a trace for its signature.
func (all *tiers) remember(t *trace, fresh lowering) {
	if l, known := all.lowerings.Get(t.key); known && all.verifies {
		// The words of Python's exception may differ from run to run.
		if l.refusal != nil && fresh.refusal != nil {
			return
		}
		l.verify(fresh, aten.Args{Op: t.op.Op})
	}
	fresh.function = t.function
	all.lowerings.Put(t.key, fresh)
}

// abandonTrace ends a trace with no result. A refusal leaves the signature to the CPU, and one with no
// reason says that the op has no decomposition at all. Any other end, such as Ctrl-C, says nothing
// about the signature, and so is not remembered.
func (e *Engine) abandonTrace(request *Request, isRefusal bool, reason string) {
	if t := e.traces.take(request.Trace); isRefusal {
		t.op.undecomposable = reason == ""
		e.tiers.remember(t, lowering{refusal: &aten.Refusal{Reason: reason}})
	}
}

// endTrace turns the decomposition's results into the signature's template, if they can be replayed.
func (e *Engine) endTrace(request *Request, results []aten.Arg) {
	t := e.traces.take(request.Trace)
	if t.op.ReturnsList() {
		results = results[0].Items
	}
	var outputs []aten.Output
	var computed []*graph.Value
	add := func(output aten.Output, v tensor.View) {
		output.Type, output.Strides = v.Type(), aten.StridesLike(&v)
		outputs = append(outputs, output)
		if output.IsComputed() {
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
			e.tiers.remember(t, lowering{refusal: &aten.Refusal{Reason: "a result is no tensor on the device"}})
			return
		}
	}
	for _, s := range t.written {
		if !slices.ContainsFunc(outputs, func(o aten.Output) bool { return o.Into != nil && *o.Into == s.place }) {
			add(aten.Output{Into: &s.place}, s.view)
		}
	}
	if template := e.linked(t, outputs, computed); template != nil {
		e.tiers.remember(t, lowering{template: template})
		return
	}
	kernel, kept := t.Fuse(t.op.Name, computed, t.isDynamic)
	l := lowering{template: aten.Traced(kernel, t.operands, outputs, kept)}
	if t.op.Caller != nil {
		l.template, l.refusal = aten.LowerCaller(t.signature, l.template)
	}
	e.tiers.remember(t, l)
}
