package graph

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// Capture records work and runs none of it, so that it can be replayed as one kernel. Unlike a Trace it
// is told no inputs: they are the stand-ins that its work turns out to need.
type Capture struct {
	Recorder
}

// Result is a value that a replay must store.
type Result struct {
	Value *Value
	// Earlier is the stand-in for what the value overwrites, or nil.
	Earlier *Value
}

// Fused is a capture's work as a chain. That has one link, unless it has collectives, each of which is a link too.
type Fused struct {
	Chain *Chain
	// Inputs holds the stand-in for each of the chain's inputs.
	Inputs []*Value
	// Keys holds what was recorded in the place of each of its random keys.
	Keys []uint64
}

// Fuse ends the capture. Its numbers become constants. If a check fails, each result that was computed
// from its earlier value keeps that value, unless going back would cost a copy.
func (c *Capture) Fuse(name string, results []Result) (f Fused) {
	c.dropDead()
	nodes := withoutDead(c.nodes)
	if slices.ContainsFunc(nodes, func(n node) bool { return n.kernel.Collective != nil }) {
		return linkedAtCollectives(name, nodes, results)
	}
	var p Program
	f.Inputs = p.addKernels(nodes, nil)
	for _, r := range results {
		if r.Value.ref == 0 {
			// No kernel reads this stand-in: it is stored as it is.
			f.Inputs, p.Inputs = append(f.Inputs, r.Value), append(p.Inputs, r.Value.Type)
			r.Value.ref = ref(-len(f.Inputs))
		}
		p.outputs = append(p.outputs, r.Value.ref)
	}

	b := KernelBuilder{Label: Label{name, p.Rules(false)}, fused: len(nodes)}
	inputs, outputs := b.inlineNodes(&p, nodes, func(role Role, _ int, number uint64) bool {
		if role == RandomKey {
			f.Keys = append(f.Keys, number)
		}
		return role == RandomKey
	})
	if len(b.failures) > 0 {
		failed := hlo.Stack(0, b.failures...).Any(0)
		for i, r := range results {
			if r.isUpdate() && !(r.Value.users > 1 && isPartialWrite(outputs[i])) {
				b.restored, outputs[i] = append(b.restored, i), outputs[i].Unless(failed, inputs[r.Earlier.ref.input()])
			}
		}
	}
	whole := Alone(b.Kernel(outputs...))
	f.Chain = &Chain{[]link{{whole.Kernels[0], whole.operands, f.Keys}}, whole.outputs}
	return f
}

// linkedAtCollectives fuses the work between collectives. No result is restored if a check fails, so the
// journal retains what such a replay overwrites.
func linkedAtCollectives(name string, nodes []node, results []Result) (f Fused) {
	var outputs []*Value
	for _, r := range results {
		outputs = append(outputs, r.Value)
	}
	isKnown, needed := map[*Value]bool{}, slices.Clone(outputs)
	eachOutput(nodes, func(v *Value) { isKnown[v] = true })
	addInputs := func(values []*Value) {
		for _, v := range values {
			if !isKnown[v] {
				f.Inputs, isKnown[v] = append(f.Inputs, v), true
			}
		}
	}
	for _, n := range nodes {
		if addInputs(n.operands); n.kernel.Collective != nil {
			needed = append(needed, &n.outputs[0])
		}
	}
	addInputs(outputs)
	pieces := newPieces(apart(nodes, func(n node) *Kernel { return n.kernel }), needed)
	var others []*piece
	for _, p := range pieces {
		if p.nodes[0].kernel.Collective != nil {
			p.kernel = p.nodes[0].kernel
		} else {
			others = append(others, p)
		}
	}
	buildKernels(name, others, false)
	for _, p := range pieces {
		for i, role := range p.kernel.Roles[len(p.inputs):] {
			if role == RandomKey {
				f.Keys = append(f.Keys, p.numbers[i])
			}
		}
	}
	f.Chain = chainOf(pieces, f.Inputs, outputs)
	return f
}

func (r Result) isUpdate() bool {
	return r.Earlier != nil && r.Earlier.ref.isInput() && r.Earlier.Type.Equal(r.Value.Type)
}

// isPartialWrite reports whether x is another array with some elements replaced. That is done in place. If
// later work reads x, as attention reads a cache of keys, the array as it was could be kept only in a copy.
func isPartialWrite(x hlo.Value) bool {
	in, operands := x.Producer()
	if in.Name() == "stablehlo.reshape" {
		return isPartialWrite(operands[0])
	}
	return slices.Contains([]string{"stablehlo.scatter", "stablehlo.dynamic_update_slice"}, in.Name())
}

// Alone returns a program that runs a kernel once, and returns all of its outputs.
func Alone(kernel *Kernel) *Program {
	p := &Program{dataflow: &dataflow{Kernels: []*Kernel{kernel}}}
	for i, role := range kernel.Roles {
		if role == Operand {
			p.Inputs = append(p.Inputs, kernel.Params[i])
			p.operands = append(p.operands, ref(-len(p.Inputs)))
		}
	}
	for i := range kernel.Outputs {
		p.outputs = append(p.outputs, ref(i+1))
	}
	p.seal()
	return p
}

// Order returns the positions of results, in the order in which their values were computed.
func (c *Capture) Order(results []Result) []int {
	places := map[*Value]int{}
	eachOutput(c.nodes, func(v *Value) { places[v] = len(places) })
	order := hlo.Range(0, len(results))
	slices.SortStableFunc(order, func(a, b int) int { return places[results[a].Value] - places[results[b].Value] })
	return order
}
