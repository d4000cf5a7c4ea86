package dispatch

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/graph"
)

// linked returns the template of a large graph from torch.compile, or nil for any other trace.
func (e *Engine) linked(t *trace, outputs []aten.Output, computed []*graph.Value) *aten.Template {
	if !t.op.IsGraph() {
		return nil
	}
	kinds := map[string]graph.OpKind{}
	for _, o := range e.tiers.ops {
		kinds[o.Name] = o.Kind
	}
	chain := t.Link(t.op.Name, computed, t.isDynamic, kinds)
	if chain == nil {
		return nil
	}
	return &aten.Template{Chain: chain, Operands: t.operands, Outputs: outputs}
}

// recordChain is record for a template with a chain. Its links are programs of their own, so that they are
// compiled once whatever surrounds them. They are cut only once the outputs have been stored, since only
// then is it known which inputs can be donated.
func (in *invocation) recordChain(template *aten.Template, args aten.Args) {
	in.device.Flush()
	in.operands = in.operands[:0]
	for _, place := range template.Operands {
		in.operands = append(in.operands, in.accessor.Read(&args.In(place).View))
	}
	computed := template.Chain.Record(in.recorder, in.operands, in.nextKey)
	for i := range template.Outputs {
		output := &template.Outputs[i]
		if view := in.viewFor(output, args); output.IsComputed() {
			in.accessor.Write(&view, computed[0])
			computed = computed[1:]
		}
	}
	in.device.FlushLinks()
}
