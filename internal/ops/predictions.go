package ops

import (
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// The reply to most calls follows from their words and settings alone, whatever their tensors hold and wherever those lie.
// When such a call comes again, the shim is given a prediction. From then on it answers by itself, and the call is recorded later.

// A new epoch begins once the predictions have this many words. That bounds their memory, here and in each thread of the shim.
const maxPredictedWords = 1 << 19

// prediction is a call with its own numbers, and all that is needed to record it.
type prediction struct {
	*cachedCall
	// templates has one for each position of a foreach op's lists, and else one in all.
	templates []*aten.Template
	storages  int
}

type predictions struct {
	all          []prediction
	ids          map[string]int
	epoch, words int
	key          []byte
	// These are reused from call to call.
	request   wire.Request
	generator kernel.Generator
}

// Epoch returns that of the predictions which hold.
func (d *Dispatcher) Epoch() int { return d.predictions.epoch }

// PrecisionCode returns the backlog's word for the precision that the user has chosen for a thread.
func (d *Dispatcher) PrecisionCode(thread int) int {
	if chosen := d.PrecisionOf(thread); chosen != nil {
		return 1 + int(*chosen)
	}
	return 0
}

// isPredictable reports whether a call that has just been recorded would be answered in the same way every time.
func (in *invocation) isPredictable(args aten.Args) bool {
	switch caution := &in.op.Caution; {
	case in.Trace != 0, in.Probed, args.Measured != nil, caution.Picks != nil && caution.Picks(args):
		return false
	case functionOf(args) != 0:
		// A compiled graph is many launches, which are not to wait, and its function may be dropped.
		return false
	}
	// To verify a decomposition is to trace it again, which takes Python.
	return !in.verifies || !in.Traced
}

// predict adds a prediction to the reply, if the shim wants one and can have it. The backlog is empty, so an epoch may end.
func (in *invocation) predict(args aten.Args, templates ...*aten.Template) {
	if !in.WantsPrediction || !in.isPredictable(args) {
		return
	}
	t := &in.predictions
	t.key = wordings.Append(t.key[:0], &in.calls.call)
	id, known := t.ids[string(t.key)]
	if !known {
		if t.ids == nil || t.words > maxPredictedWords {
			t.all, t.ids, t.words, t.epoch = nil, map[string]int{}, 0, t.epoch+1
		}
		id, t.words = abi.Predicted+len(t.all), t.words+len(in.Words)
		t.all = append(t.all, prediction{newCachedCall(&in.calls.call, &in.decoder, in.Places), slices.Clone(templates), len(in.reply.Handles)})
		t.ids[string(t.key)] = id
	}
	var record [abi.PredictionWords]int
	record[abi.PredictionID], record[abi.PredictionEpoch], record[abi.PredictionPrecision] = id, t.epoch, in.PrecisionCode(in.Thread)
	record[abi.PredictionStorages], record[abi.PredictionBytes] = len(in.reply.Handles), newBytesOf(templates)
	for _, template := range templates {
		record[abi.PredictionKeys] += template.Keys()
	}
	start := len(in.reply.Words)
	in.reply.Add(record[:]...)
	in.reply.AddInts(in.writtenPlaces(args, templates[0]))
	in.reply.PredictionWords = len(in.reply.Words) - start
}

// writtenPlaces returns the places for which hasNewOverlap would look at the other arguments.
func (in *invocation) writtenPlaces(args aten.Args, template *aten.Template) (places []int) {
	for _, output := range template.Outputs {
		for place := 0; output.Into != nil && !in.op.Foreach && place < in.cached.slots.Count(); place++ {
			if in.cached.slots.View(place) == &args.In(*output.Into).View {
				places = append(places, place)
			}
		}
	}
	return places
}

// Follow records the predicted call that some entries begin with, and returns the entries after it. An error is a fault of ours.
// The call's new storages exist even then.
func (d *Dispatcher) Follow(entries []int, r Recorder) (rest []int, err error) {
	t := &d.predictions
	p, site, on := &t.all[entries[0]-abi.Predicted], entries[1], r.On()
	t.generator = kernel.Generator{Seed: uint64(entries[2]), Offset: uint64(entries[3])}
	handles, places := entries[4:][:p.storages], entries[4+p.storages:]
	on.Caller.Site, rest = site, places[p.slots.Count()*abi.PlaceWords:]
	t.request.Caller.Caller, t.request.Generator = on.Caller, &t.generator
	in := invocation{d, &t.request, d.ops[p.args.Op.ID], r, on, p.cachedCall, nil, handles}
	defer func() {
		for _, handle := range in.handles {
			d.Storages.Put(handle, tensor.NewStorage(on, 0))
		}
	}()
	defer fault.Recover(&err)
	if !p.slots.Place(places, &d.Storages, on) {
		if err := in.checkPlacement(p.args); err != nil {
			return rest, err
		}
	}
	// The shim has made sure that the new storages fit.
	if in.begin(0, nil); !in.op.Foreach {
		in.recordPredicted(p.templates[0], p.args)
	} else {
		items := itemsOf(p.args)
		for i, template := range p.templates {
			in.recordPredicted(template, items(i))
		}
	}
	r.EndOp(in.op.Kind)
	return rest, nil
}

func (in *invocation) recordPredicted(template *aten.Template, args aten.Args) {
	if in.verifies {
		lowering{template: template}.verify(in.lowered(byRule, args), args)
	}
	in.record(template, args)
}
