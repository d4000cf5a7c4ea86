package dispatch

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/tensor"
)

// needsProbe handles a call that writes to memory that another of its arguments uses. Values are
// immutable, so any such call would work here. But PyTorch refuses many, op by op, and code that is
// written here should run there. So its CPU kernel is asked, once for each signature.
func (in *invocation) needsProbe(template *aten.Template, args aten.Args) bool {
	if in.op.IsGraph() {
		return false
	}
	var pattern []int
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
			if overlap := written.Overlap(&arg.View); overlap == tensor.Partial || overlap == tensor.Full && !template.Pointwise {
				pattern = append(pattern, into.Arg, place.Arg, place.Item, int(overlap))
			}
		})
	}
	if pattern == nil || in.Trace != 0 {
		return false
	}
	key := tensor.AppendInts(slices.Clone(in.signature(byProbe, in.op, args)), pattern)
	if in.Probed {
		in.lowerings.Put(key, lowering{})
	} else if _, allowed := in.lowerings.Get(key); !allowed {
		in.reply.Status = NeedsProbe
	}
	return in.reply.Status == NeedsProbe
}
