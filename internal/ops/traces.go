package ops

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// trace is one run of a PyTorch decomposition on stand-in tensors. The ops that it calls are recorded
// apart, and fused into the template that serves the signature from then on.
type trace struct {
	Unrun
	inputs []*tape.Value
	op     *op
	parent *trace
	key    []byte
	// function is the number of the Python function that is traced, or zero.
	function int
	// The ops within the trace take the precisions in its key, whatever the settings are by then.
	ofMatMuls, ofConvolutions hlo.Precision
	// signature is kept for an op whose rule calls what is traced.
	signature aten.Signature
	// isDynamic marks a callee, or a compiled graph, whose numbers and sizes may change.
	isDynamic bool
	// operands are the arguments that have elements, and written the stand-ins that the op may change.
	operands []aten.Place
	written  []standIn
	// generator takes the draws of the trace, so that the user's does not advance.
	generator kernel.Generator
}

// Unrun is a Recorder whose work does not run, but is fused when it ends.
type Unrun struct{ *tape.Tape }

func (u Unrun) On() *tape.Tape            { return u.Tape }
func (Unrun) Reserve(int, bool)           {}
func (Unrun) EndOp(tape.OpKind)           {}
func (Unrun) Flush()                      {}
func (Unrun) Alone(_ bool, record func()) { record() }

func (t *trace) NextKey(*kernel.Generator) uint64 { return t.generator.NextKey() }

// TraceOf returns the recorder of a trace that has begun and not ended.
func (d *Dispatcher) TraceOf(id int) Recorder { return d.traces[id] }

func (d *Dispatcher) takeTrace(id int) *trace {
	defer delete(d.traces, id)
	return d.traces[id]
}

type standIn struct {
	place aten.Place
	view  tensor.View
}

// mayTrace reports whether a decomposition could serve the call.
func (in *invocation) mayTrace(args aten.Args) bool {
	ok := !in.op.undecomposable || in.verifies
	// Some decompositions end in the op that they began with. A loop within a loop is no such case.
	for t := in.traces[in.Trace]; t != nil && in.op.Caller == nil; t = t.parent {
		ok = ok && t.op.Family() != in.op.Family()
	}
	args.Each(func(place aten.Place, arg *aten.Arg) {
		ok = ok && arg.Kind != aten.Opaque && arg.Kind != aten.Foreign && !(in.op.Params[place.Arg].Written && arg.View.Repeats())
	})
	return ok
}

// BeginTrace replies with the trace's id, and a stand-in for each tensor on the device.
func (d *Dispatcher) BeginTrace(request *wire.Request, reply *wire.Reply) {
	t := &trace{Unrun: Unrun{tape.New()}, op: d.ops[request.Op], parent: d.traces[request.Trace]}
	args := d.argsOf(request)
	t.key, t.function = slices.Clone(d.keyOf(byTrace, args, nil)), functionOf(args)
	t.ofMatMuls, t.ofConvolutions = args.Precision, args.ConvolutionPrecision
	t.isDynamic = t.op.IsGraph() && args.Get("dynamic").Int != 0
	var sizes map[string][]int
	if t.op.Caller != nil {
		t.signature, t.isDynamic, sizes = aten.Signature{Args: args.Clone()}, true, t.op.Caller.StandIns(args)
	}
	d.lastTrace++
	d.traces[d.lastTrace] = t
	reply.Add(d.lastTrace)
	args.Each(func(place aten.Place, arg *aten.Arg) {
		if arg.Kind != aten.Tensor {
			return
		}
		original := arg.View.Clone()
		if sizes, ok := sizes[t.op.Params[place.Arg].Name]; ok {
			original.Sizes, original.Strides = sizes, tensor.ContiguousStrides(sizes)
		}
		view := d.newTensor(t.Tape, original.Type(), aten.StridesLike(&original), reply)
		if !view.IsEmpty() {
			t.operands, t.inputs = append(t.operands, place), append(t.inputs, &tape.Value{Type: view.Type()})
			d.Accessor.Write(&view, t.inputs[len(t.inputs)-1])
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

// AbandonTrace ends a trace with no result. A refusal leaves the signature to the CPU, and one with no
// reason says that the op has no decomposition at all. Any other end, such as Ctrl-C, says nothing
// about the signature, and so is not remembered.
func (d *Dispatcher) AbandonTrace(request *wire.Request, isRefusal bool, reason string) {
	if t := d.takeTrace(request.Trace); isRefusal {
		t.op.undecomposable = reason == ""
		d.remember(t, lowering{refusal: &aten.Refusal{Reason: reason}})
	}
}

// EndTrace turns the decomposition's results into the signature's template, if they can be replayed.
func (d *Dispatcher) EndTrace(request *wire.Request, results []aten.Arg) {
	t := d.takeTrace(request.Trace)
	if t.op.ReturnsList() {
		results = results[0].Items
	}
	var outputs []aten.Output
	var computed []*tape.Value
	add := func(output aten.Output, v tensor.View) {
		output.Type, output.Strides = v.Type(), aten.StridesLike(&v)
		outputs = append(outputs, output)
		if output.IsComputed() {
			computed = append(computed, d.Accessor.Read(&v))
		}
	}
	for i := range results {
		output := aten.Output{Into: t.op.Destination(i), Returned: true}
		switch result := &results[i]; {
		case result.Kind == aten.Tensor && result.View.Storage.Tape == t.Tape:
			add(output, result.View.Clone())
		case output.Into == nil && (result.Kind == aten.None || t.op.Returns[0] == "bool" && result.Kind == aten.Bool):
			output.Constant = *result
			outputs = append(outputs, output)
		default:
			d.remember(t, lowering{refusal: &aten.Refusal{Reason: "a result is no tensor on the device"}})
			return
		}
	}
	for _, s := range t.written {
		if !slices.ContainsFunc(outputs, func(o aten.Output) bool { return o.Into != nil && *o.Into == s.place }) {
			add(aten.Output{Into: &s.place}, s.view)
		}
	}
	if t.op.IsGraph() {
		policy := schedule.Policy{Kinds: d.Kinds(), IsDynamic: t.isDynamic}
		if layered := schedule.Divide(t.Thread, t.inputs, computed, policy); len(layered.Launches) > 1 {
			chain, _ := layered.Chain(t.op.Name)
			d.remember(t, lowering{template: &aten.Template{Chain: chain, Operands: t.operands, Outputs: outputs}})
			return
		}
	}
	l := lowering{template: aten.Traced(schedule.Fuse(t.op.Name, t.Thread, t.inputs, computed, t.isDynamic), t.operands, outputs)}
	if t.op.Caller != nil {
		l.template, l.refusal = aten.LowerCaller(t.signature, l.template)
	}
	d.remember(t, l)
}
