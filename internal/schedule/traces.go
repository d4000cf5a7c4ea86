package schedule

import (
	"slices"

	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// A trace and a capture run nothing. Their work is planned once, and fused into kernels that are then called many times.

// Layered is such work, divided into layers.
type Layered struct {
	Schedule
	work    tape.Work
	inputs  []*tape.Value
	results []program.ID
	policy  Policy
}

// Divide plans the work for some outputs, given stand-ins that are to be its first inputs.
func Divide(t *tape.Thread, inputs, outputs []*tape.Value, policy Policy) *Layered {
	l := &Layered{inputs: inputs, policy: policy}
	l.work.Read(t, inputs...)
	l.work.Load(-1)
	l.results, policy.Cut = l.work.IDs(outputs), Layers
	skipCopies(&l.work, l.results)
	l.Schedule = planFor(&l.work, l.results, policy)
	return l
}

// Chain fuses each layer. It also returns the inputs: the given stand-ins, and then any others that the work needs.
func (l *Layered) Chain(name string) (*program.Chain, []*tape.Value) {
	w, parts, inputs := &l.work, make([]program.Part, len(l.Launches)), slices.Clip(l.inputs)
	for i := range l.Launches {
		parts[i] = l.Launches[i].Part
	}
	for _, i := range l.Layers {
		w.Nodes[i].BeginsProgram = true
	}
	for id := len(inputs); id < len(w.Values); id++ {
		if !w.Values[id].IsPending() && l.lastUse[id] != never {
			inputs = append(inputs, w.Values[id])
		}
	}
	// Light layers of a capture are small programs, whose launches cost more than optimised code would save.
	fusion := program.Fusion{Name: name, KeepsNumbers: l.policy.IsDynamic, IsFinelyCut: l.policy.IsCapture && len(l.Layers) > 1, MayBeUnfused: l.policy.IsCapture}
	return fusion.Link(&w.Graph, parts, w.IDs(inputs), l.results), inputs
}

// Fuse makes one kernel of such work, with exactly the given inputs and outputs.
func Fuse(name string, t *tape.Thread, inputs, outputs []*tape.Value, isDynamic bool) program.Call {
	var w tape.Work
	w.Read(t, inputs...)
	w.Load(-1)
	part := program.Part{Inputs: w.IDs(inputs), Outputs: w.IDs(outputs)}
	part.Nodes = planFor(&w, part.Outputs, Policy{Cut: Whole}).Launches[0].Nodes
	_ = new(program.Maker).Make(&w.Graph, &part)
	return program.Fusion{Name: name, KeepsNumbers: isDynamic}.Fuse(&w.Graph, part)
}

// planFor plans work of which only some results are needed, whatever else Python still holds.
func planFor(w *tape.Work, results []program.ID, policy Policy) Schedule {
	for id := range w.Facts {
		w.Facts[id].Holders = 0
	}
	for _, id := range results {
		w.Facts[id].Holders++
	}
	return Plan(w, nil, policy)
}

// skipCopies replaces each result that is a mere copy of a computed value with that value. A graph
// changes an input by such a copy, and a link that returned both could not work in the input's memory.
func skipCopies(w *tape.Work, results []program.ID) {
	for _, n := range w.Nodes {
		if !n.Kernel.IsIdentity() || !w.Values[n.Operands[0]].IsPending() || slices.Contains(results, n.Operands[0]) {
			continue
		}
		if i := slices.Index(results, n.First); i >= 0 {
			results[i] = n.Operands[0]
		}
	}
}
