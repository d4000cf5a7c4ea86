package ops

import (
	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/tensor"
)

// overlap says how a written argument shares its memory with another.
type overlap struct {
	written, other aten.Place
	kind           tensor.Overlap
}

// needsProbe asks the shim to run the CPU kernel on zeros first, if that may refuse the call or warn of it.
func (in *invocation) needsProbe(template *aten.Template, args aten.Args) bool {
	caution := &in.op.Caution
	switch {
	case in.hasNewOverlap(template, args):
		in.reply.Add(aten.TrueSizes)
	case caution.Picks != nil && !in.Probed && in.Trace == 0 && caution.Picks(args):
		in.reply.Add(caution.Longest)
	default:
		return false
	}
	in.reply.Status = abi.NeedsProbe
	return true
}

// hasNewOverlap handles a call that writes to memory that another of its arguments uses. Values are
// immutable, so any such call would work here. But PyTorch refuses many, op by op, and code that is
// written here should run there. So its CPU kernel is asked, once for each signature.
func (in *invocation) hasNewOverlap(template *aten.Template, args aten.Args) bool {
	if in.op.IsGraph() {
		return false
	}
	var overlaps []overlap
	for i := range template.Outputs {
		into := template.Outputs[i].Into
		if into == nil {
			continue
		}
		written := &args.In(*into).View
		args.Each(func(place aten.Place, arg *aten.Arg) {
			if arg.View.Storage != written.Storage || place == *into {
				return
			}
			if kind := written.Overlap(&arg.View); kind == tensor.Partial || kind == tensor.Full && !template.Pointwise {
				overlaps = append(overlaps, overlap{*into, place, kind})
			}
		})
	}
	if overlaps == nil || in.Trace != 0 {
		return false
	}
	key := in.keyOf(byProbe, args, overlaps)
	if in.Probed {
		in.lowerings.Put(key, lowering{})
		return false
	}
	_, allowed := in.lowerings.Get(key)
	return !allowed || in.verifies
}
