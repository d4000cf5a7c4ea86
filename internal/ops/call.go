package ops

import (
	"cmp"
	"slices"
	"strings"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// invocation is a call while it holds the lock.
type invocation struct {
	*Dispatcher
	*wire.Request
	op       *op
	recorder Recorder
	tape     *tape.Tape
	cached   *cachedCall
	// reply is nil for a call that the shim has answered. handles then lists those that it has given to new storages.
	reply   *wire.Reply
	handles []int
}

// Measure is the counts from which the sizes of a call's results follow.
type Measure struct {
	Counts *tape.Value
	// Bounds holds the most that they can be.
	Bounds []int
}

// Call records a call, or says in the reply what the shim must do first. If the sizes of its results depend on data
// that has not been measured, it returns what is to be read, and must be called again with that.
func (d *Dispatcher) Call(request *wire.Request, r Recorder, reply *wire.Reply, measured []int) (*Measure, error) {
	in := invocation{d, request, d.ops[request.Op], r, r.On(), nil, reply, nil}
	args, err := in.decode()
	args.Measured = measured
	switch {
	case err != nil && in.op.Foreach:
		reply.Status = abi.NeedsComposite
	case err != nil:
		return nil, err
	case in.op.Foreach:
		in.recordEach(args)
	case in.recordInChunks(args):
	default:
		if measure := in.measure(args); measure != nil {
			return measure, nil
		}
		if template := in.choose(args); template != nil && !in.needsProbe(template, args) && !in.needsResize(template, args) {
			in.begin(template.NewBytes(), template)
			in.recordWhole(template, args)
			in.predict(args, template)
		}
	}
	if reply.Status == abi.Done {
		r.EndOp(in.op.Kind)
	}
	return nil, nil
}

func (in *invocation) recordWhole(template *aten.Template, args aten.Args) {
	if template.Chain == nil && !(in.op.IsGraph() && template.Kernel.IsLarge) {
		in.record(template, args)
		return
	}
	// The closure has copies, so that the arguments of other calls stay on the stack.
	own, ownArgs := *in, args
	in.recorder.Alone(template.Chain != nil, func() { own.record(template, ownArgs) })
}

// begin comes once a call is sure to be recorded, if its new tensors fit. It tells the steps of the call.
// template is nil unless the call has just one.
func (in *invocation) begin(newBytes int, template *aten.Template) {
	mayFuse := newBytes > 0 && template != nil && template.Kernel != nil && template.Chain == nil && template.Kernel.MayFuse()
	steps, kind := in.tape.Steps, in.op.Kind
	if in.InBackward || in.tape.Transaction != 0 || in.tape.Span == nil {
		in.recorder.Reserve(newBytes, mayFuse)
		steps.GoOn()
		return
	}
	var first, last, weight *tensor.Storage
	goesOn := false
	for i := 0; i < in.cached.slots.Count() && weight == nil; i++ {
		if s := in.cached.slots.View(i).Storage; s.Value() != nil {
			if first, last, goesOn = cmp.Or(first, s), s, goesOn || steps.HasComputed(s.Value()); s.Value().IsParameter {
				weight = s
			}
		}
	}
	if weight == nil && last != nil && in.op.endsInWeight && !steps.HasComputed(last.Value()) {
		weight = last
	}
	// The links of a forward graph need not have all of their results at once.
	in.recorder.Reserve(newBytes, mayFuse || template != nil && template.Chain != nil && weight != nil && weight.Value().Edges > 0)
	switch {
	case weight != nil:
		steps.TakeWeight(&weight.LastUse, kind.Hash, weight.Value())
		if !in.tape.InForward && weight.Value().Edges > 0 {
			// The cuts of a resumed run must not depend on what it has done to load its state.
			if in.tape.InForward = true; in.IsDeterministic {
				in.recorder.Flush()
			}
		}
	case goesOn:
		steps.GoOn()
	case first != nil:
		steps.Start(&first.LastUse, kind.Hash)
	default:
		steps.Make(kind.Hash)
	}
}

// checkPlacement fails unless every tensor is on the call's device, and within its storage.
func (in *invocation) checkPlacement(args aten.Args) (err error) {
	args.Each(func(place aten.Place, arg *aten.Arg) {
		param, where := &in.op.Params[place.Arg], ""
		switch storage := arg.View.Storage; {
		case arg.Kind == aten.Foreign && !strings.HasSuffix(param.Name, "lengths"):
			where = arg.Text
		case arg.IsNumber() && param.Written:
			where = "cpu"
		case storage != nil && storage.Tape != in.tape && storage != wire.NoStorage:
			where = "another tpu device"
		case storage != nil && err == nil:
			err = arg.View.CheckBounds()
		}
		if where != "" {
			err = fault.New(fault.Runtime, "Expected all tensors to be on the same device, but %s got %s on %s and others on tpu:%d",
				in.op.Name, param.Name, where, in.Device)
		}
	})
	return err
}

// measure records the measuring part of the op's rule, if one is still to be run.
func (in *invocation) measure(args aten.Args) *Measure {
	if in.op.Rule == nil || !in.op.Rule.Measures() || args.Measured != nil {
		return nil
	}
	template := in.lowered(byMeasure, args).template
	if template == nil || template.Kernel == nil {
		return nil
	}
	return &Measure{in.compute(template, args)[0], template.Bounds}
}

// needsResize asks the shim to resize the first out= argument that does not fit its result.
func (in *invocation) needsResize(template *aten.Template, args aten.Args) bool {
	for i := range template.Outputs {
		if output := &template.Outputs[i]; output.Into != nil && !slices.Equal(args.In(*output.Into).View.Sizes, output.Type.Dims) {
			in.reply.Status = abi.NeedsResize
			in.reply.Add(output.Into.Arg, aten.BoolArg(in.op.Caution.ResizesQuietly).Int)
			in.reply.AddInts(output.Type.Dims)
			in.reply.AddInts(output.Strides)
			return true
		}
	}
	return false
}

// compute records a template's kernel or chain. The list of results lasts until the next use.
func (in *invocation) compute(template *aten.Template, args aten.Args) []*tape.Value {
	in.operands = in.operands[:0]
	for _, place := range template.Operands {
		in.operands = append(in.operands, in.Accessor.Read(&args.In(place).View))
	}
	nextKey := func() uint64 { return in.recorder.NextKey(in.Generator) }
	if template.Chain != nil {
		return in.tape.RecordChain(template.Chain, in.operands, func(uint64) uint64 { return nextKey() })
	}
	in.numbers, in.computed = template.AppendNumbers(in.numbers[:0], args, nextKey), in.computed[:0]
	outputs := in.tape.Record(template.Kernel, in.operands, in.numbers)
	for i := range outputs {
		in.computed = append(in.computed, &outputs[i])
	}
	return in.computed
}

// record records a call, stores its outputs, and adds those that it returns to the reply.
func (in *invocation) record(template *aten.Template, args aten.Args) {
	computed := in.compute(template, args)
	for i := range template.Outputs {
		var view tensor.View
		output := &template.Outputs[i]
		switch {
		case output.Type.DType == hlo.Invalid && in.reply != nil:
			in.reply.AddConstant(&output.Constant)
		case output.Type.DType == hlo.Invalid:
		case output.Into == nil && in.reply != nil:
			view = in.newTensor(in.tape, output.Type, output.Strides, in.reply)
		case output.Into == nil:
			view = newView(in.tape, output.Type, output.Strides)
			in.Storages.Put(in.handles[0], view.Storage)
			in.handles = in.handles[1:]
		default:
			if view = args.In(*output.Into).View; output.Returned && in.reply != nil {
				in.reply.Add(abi.Argument, output.Into.Arg)
			}
		}
		if output.IsComputed() {
			in.Accessor.Write(&view, computed[0])
			computed = computed[1:]
		}
	}
}
