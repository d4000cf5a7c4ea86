package dispatch

import (
	"encoding/binary"
	"slices"
	"strings"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// invocation is a call while it holds the lock.
type invocation struct {
	*Engine
	*Request
	op       *op
	device   *device.Device
	recorder *graph.Recorder
	reply    *Reply
	form     *form
}

func (e *Engine) call(request *Request, d *device.Device, reply *Reply) error {
	if err := d.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	counts, err := e.attempt(request, d, reply, nil)
	if counts != nil && err == nil {
		var measured []int
		measured, err = e.fetchCounts(request, d, counts)
		if err == nil {
			err = e.noteWait(reply, "finding the size of a result")
		}
		if err == nil {
			_, err = e.attempt(request, d, reply, measured)
		}
	}
	if err == nil && reply.Status == Done && request.Trace == 0 && e.EagerModeOf(request.Thread) == Blocking {
		err = e.settle(request, d)
	}
	return err
}

func (e *Engine) fetchCounts(request *Request, d *device.Device, counts *read) (measured []int, err error) {
	data := make([]byte, counts.Type.Bytes())
	if err := e.fetch(request, d, counts, data); err != nil || counts.IsPlaceholder() {
		return counts.bounds, err
	}
	for word := range slices.Chunk(data, 8) {
		measured = append(measured, int(binary.LittleEndian.Uint64(word)))
	}
	return measured, nil
}

// releaseResults frees the new tensors of a reply that the shim will never see.
func (e *Engine) releaseResults(reply *Reply) {
	for _, handle := range reply.handles {
		_ = e.Release(handle)
	}
}

// attempt answers a call, unless the sizes of its results depend on data that has not been measured.
// Then it returns the read of the counts.
func (e *Engine) attempt(request *Request, d *device.Device, reply *Reply, measured []int) (*read, error) {
	e.lock.Lock()
	defer e.lock.Unlock()
	in := invocation{e, request, e.tiers.ops[request.Op], d, e.recorder(request, d), reply, nil}
	args, err := in.decode()
	args.Measured = measured
	if err != nil {
		if in.op.Foreach {
			reply.Status = NeedsComposite
			return nil, nil
		}
		return nil, err
	}
	if request.Trace == 0 {
		// The end of a backward pass is a natural place to cut.
		if d.InBackward && !request.InBackward {
			d.Flush()
			e.runtime.Shaper.EndStep()
		}
		d.InBackward = request.InBackward
	}

	if in.op.Foreach {
		in.recordEach(args)
	} else if in.recordInChunks(args) {
		// Each chunk has ended as an op of its own.
	} else if counts, err := in.measure(args); counts != nil || err != nil {
		return counts, err
	} else if template := in.choose(args); template != nil && !in.needsProbe(template, args) && !in.needsResize(template, args) {
		reserve(request, d, template.NewBytes())
		switch {
		case template.Chain != nil:
			in.recordChain(template, args)
		case in.op.IsGraph() && template.Kernel.IsLarge() && e.groups.regions[request.Device].graphs == 0:
			// A large graph is a program of its own, so that it is compiled once whatever surrounds it. A part of
			// one with collectives waits for those.
			d.Flush()
			in.record(template, args)
			d.Flush()
		default:
			in.record(template, args)
		}
	}
	if reply.Status == Done && request.Trace == 0 {
		e.runtime.Counters.Ops++
		d.EndOp(in.op.Kind)
		if e.EagerModeOf(request.Thread) != DeferAndFuse {
			d.Flush()
		}
	}
	return nil, nil
}

// headingOf returns all of a call but its values.
func (e *Engine) headingOf(request *Request) aten.Args {
	o := e.tiers.ops[request.Op]
	args := aten.Args{Op: o.Op, DefaultDType: aten.DTypeOf(request.DefaultDType)}
	args.Precision, args.ConvolutionPrecision = e.precisionsFor(request, o)
	return args
}

func (e *Engine) argsOf(request *Request) aten.Args {
	args := e.headingOf(request)
	args.Values = e.decoder.reset(request.Words).args()
	return args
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
		case storage != nil && storage.Recorder != in.recorder && storage != noStorage:
			where = "another tpu device"
		case storage != nil && err == nil:
			err = arg.View.CheckBounds()
		}
		if where != "" {
			err = fault.New(fault.Runtime, "Expected all tensors to be on the same device, but %s got %s on %s and others on tpu:%d",
				in.op.Name, param.Name, where, in.Request.Device)
		}
	})
	return err
}

// measure launches the measuring part of the op's rule, if one is still to be run.
func (in *invocation) measure(args aten.Args) (*read, error) {
	if in.op.Rule == nil || !in.op.Rule.Measures() || args.Measured != nil {
		return nil, nil
	}
	template := in.tiers.lowered(byMeasure, args).template
	if template == nil || template.Kernel == nil {
		return nil, nil
	}
	if in.Trace != 0 {
		return nil, errUntraceable
	}
	if in.captureOn(in.device) != nil {
		return nil, notInCapture("finding the size of the result of "+in.op.Name+", which depends on data,", "Use an op of fixed size, such as torch.where.")
	}
	counts := in.beginRead(in.Request, in.device, &in.recordKernel(template, args)[0], in.op)
	counts.bounds = template.Bounds
	return counts, nil
}

// needsResize asks the shim to resize the first out= argument that does not fit its result.
func (in *invocation) needsResize(template *aten.Template, args aten.Args) bool {
	for i := range template.Outputs {
		if output := &template.Outputs[i]; output.Into != nil && !slices.Equal(args.In(*output.Into).View.Sizes, output.Type.Dims) {
			in.reply.Status = NeedsResize
			in.reply.add(output.Into.Arg, aten.BoolArg(in.op.Caution.ResizesQuietly).Int)
			in.reply.addInts(output.Type.Dims)
			in.reply.addInts(output.Strides)
			return true
		}
	}
	return false
}

func (in *invocation) recordKernel(template *aten.Template, args aten.Args) []graph.Value {
	in.operands = in.operands[:0]
	for _, place := range template.Operands {
		in.operands = append(in.operands, in.accessor.Read(&args.In(place).View))
	}
	in.numbers = template.AppendNumbers(in.numbers[:0], args, in.nextKey)
	return in.recorder.Record(template.Kernel, in.operands, in.numbers)
}

// nextKey draws a random key. Those of a trace or a capture are drawn again when it is replayed.
func (in *invocation) nextKey() uint64 {
	if in.Trace != 0 {
		return in.traces.open[in.Trace].generator.NextKey()
	}
	if c := in.captureOn(in.device); c != nil {
		return c.draws.add(in.Generator)
	}
	return in.Generator.NextKey()
}

// record records a call, stores its outputs, and adds those that it returns to the reply.
func (in *invocation) record(template *aten.Template, args aten.Args) {
	computed := in.recordKernel(template, args)
	for i := range template.Outputs {
		output := &template.Outputs[i]
		if view := in.viewFor(output, args); output.IsComputed() {
			in.accessor.Write(&view, &computed[0])
			computed = computed[1:]
		}
	}
}

// viewFor returns the tensor that is to hold an output, and adds the output to the reply if it is returned.
func (in *invocation) viewFor(output *aten.Output, args aten.Args) (view tensor.View) {
	switch {
	case output.Type.DType == hlo.Invalid:
		in.reply.addConstant(&output.Constant)
	case output.Into == nil:
		view = in.newTensor(in.recorder, output.Type, output.Strides, in.reply)
	default:
		view = args.In(*output.Into).View
		if output.Returned {
			in.reply.add(TagArgument, output.Into.Arg)
		}
	}
	return view
}

// newTensor allocates a tensor, and adds it to the reply.
func (e *Engine) newTensor(recorder *graph.Recorder, t hlo.Type, strides []int, reply *Reply) tensor.View {
	view := tensor.View{DType: t.DType, Sizes: t.Dims, Strides: strides}
	view.Storage = tensor.NewStorage(recorder, view.Span()*t.DType.Size())
	reply.addTensor(e.storages.add(view.Storage), &view)
	return view
}
