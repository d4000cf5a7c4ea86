package graph

import (
	"cmp"
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/fault"
)

// Launch is one run of a program. Whoever issues it must release its inputs and outputs.
type Launch struct {
	// Program is nil for a launch that copies its one input to a cell with other padding, by way of the host.
	// Uploaded then holds its bytes, if the host has kept them.
	Program  *Program
	Uploaded []byte
	// Exact is the program before any padding, and Sites holds the site of each of its kernels.
	Exact  *Program
	Sites  []int32
	Note   string
	Inputs []*Cell
	// Numbers is the argument that follows the inputs, as little-endian Uint32 words. It may be empty.
	// The last argument of all is a Float32 NaN, for the program's fences.
	Numbers []byte
	Outputs []*Cell
	// Batch is that of the launch, and Calls holds the call behind each of its kernels, unless it is an aside.
	Batch *Batch
	Calls []Position
	// MayFail says of each check of the kernels whether the bounds of its operands leave room for a failure. If there are
	// any, the program has a last result, the verdict, with a byte for each that is not zero if it failed.
	MayFail []bool
	// OtherBytes is the device memory that is held meanwhile by values other than the inputs.
	// Bytes is all that is held while the launch runs, other than its temporaries.
	OtherBytes, Bytes int
	// Collective is set if other ranks launch the program too.
	Collective Collective
	// IsTentative says that the other ranks may have other work around the same collectives.
	IsTentative bool
	// Failure is an error of ours that came up during the cut. The launch runs, and the next read raises it.
	Failure error

	// overwritten lists the values within the program that their storages get back if a later call fails.
	overwritten []overwritten
}

type overwritten struct {
	ref   ref
	value *Value
}

// IsAside reports whether the launch is work of our own, such as a change of padding. No failed call makes it void.
func (l *Launch) IsAside() bool { return l.Calls == nil }

// MarkTaken notes that the launch has been given the buffers that it was to be donated.
func (l *Launch) MarkTaken() {
	for _, d := range l.Program.donations {
		l.Inputs[d.input].isTaken.Store(true)
	}
}

// Shaper chooses the sizes at which each program runs.
type Shaper interface {
	// Shape may not keep inputs, or change them.
	Shape(exact *Program, inputs []*Value) Shape
}

// Shape is a Shaper's choice. The zero Shape runs a program as it is.
type Shape struct {
	// Padded comes from Program.WithKernels, and Sizes holds the values of its variables.
	Padded *Program
	Sizes  []int
	// Splits lists the kernels before which the program is to be cut. Each piece is then shaped anew.
	Splits []int
	// Note explains the choice to a user, should it need a compile.
	Note string
}

// launch turns live nodes into a program, and gives their live outputs cells.
func (r *Recorder) launch(nodes []node) {
	exact := &Program{dataflow: r.repeats.blank(), Options: r.Options}
	inputs, outputs := exact.wire(nodes, r.inputs[:0]), r.outputs[:0]
	addUsers(nodes, -1)
	eachOutput(nodes, func(v *Value) {
		if v.users > 0 {
			outputs, exact.outputs = append(outputs, v), append(exact.outputs, v.ref)
		}
	})
	r.inputs, r.outputs = inputs, outputs
	if len(outputs) == 0 && !slices.ContainsFunc(nodes, func(n node) bool { return n.kernel.isNeeded() }) {
		// The nodes were kept only for a value that has since been overwritten.
		vacateUnused(inputs)
		clearMarks(nodes, inputs)
		return
	}
	var shape Shape
	var failure error
	collective := collectiveOf(exact.Kernels)
	if collective != nil {
		// A key leaves out a kernel's Collective, so an equal dataflow may hold another one.
		exact.dataflow, exact.devices = r.repeats.sealed(), collective.Devices()
	} else {
		exact.dataflow, failure = r.repeats.recognised(r.Verifies)
	}
	if collective == nil && r.Shaper != nil && !slices.ContainsFunc(inputs, func(v *Value) bool { return v.IsShared }) {
		// The cut is half made, so a panic must not end it. The exact program is always right.
		failure = cmp.Or(failure, fault.Catch(func() { shape = r.Shaper.Shape(exact, inputs) }))
	}
	if shape.Splits != nil {
		addUsers(nodes, 1)
		clearRefs(nodes, inputs)
		begin := 0
		for _, end := range append(shape.Splits, len(nodes)) {
			r.launch(nodes[begin:end])
			begin = end
		}
		return
	}

	launch := &Launch{
		Program: exact, Exact: exact, Note: shape.Note, Collective: collective, IsTentative: r.IsTentative, Failure: failure,
		Inputs: make([]*Cell, len(inputs)), Outputs: make([]*Cell, len(outputs)),
	}
	if shape.Padded != nil {
		// Donations are no part of a shape, so each launch has a copy of its own.
		padded := *exact
		padded.dataflow = shape.Padded.dataflow
		launch.Program = &padded
	}
	r.packed = launch.addNumbers(nodes, shape.Sizes, r.packed[:0])
	eachOutput(nodes, func(v *Value) {
		if v.isOverwritten && v.users == 0 {
			launch.overwritten = append(launch.overwritten, overwritten{v.ref, v})
		}
	})
	for i := 0; r.collectivesLeft > 0 && i < len(nodes); i++ {
		if nodes[i].kernel.Collective != nil {
			r.collectivesLeft--
		}
	}
	r.bind(launch, inputs, outputs)
	clearMarks(nodes, inputs)
	r.submit(launch)
}

// clearMarks ends what a cut has noted in its values.
func clearMarks(nodes []node, inputs []*Value) {
	clearRefs(nil, inputs)
	eachOutput(nodes, func(v *Value) { v.ref, v.replaces = 0, nil })
}

func vacateUnused(inputs []*Value) {
	for _, input := range inputs {
		if input.users == 0 {
			input.cell.vacate()
		}
	}
}

// bind hands the launch its inputs, padded as its program needs them, and new cells for its outputs.
func (r *Recorder) bind(launch *Launch, inputs, outputs []*Value) {
	p := launch.Program
	for i, input := range inputs {
		if input.cell.heldBackBy != r.journal {
			r.issueHeldBack(input.cell)
		}
		if !input.cell.Type.Equal(p.Inputs[i]) {
			r.repad(input, p.Inputs[i], launch)
		}
		input.cell.age()
		launch.Inputs[i] = input.cell.Hold()
		launch.OtherBytes -= p.Inputs[i].Bytes()
	}
	launch.OtherBytes += r.Memory.Held
	donatedBytes, cells := 0, make([]Cell, len(outputs))
	for i, v := range outputs {
		t := p.results[i]
		launch.Outputs[i] = r.Memory.occupy(&cells[i], t).Hold()
		cells[i].isFromHost, cells[i].made = launch.RunsOnHost(), v.made
		if donor := v.donor(); donor != nil && donor.cell.Type.Equal(t) && launch.mayDonate(donor) && r.collectivesLeft == 0 {
			p.donations, donatedBytes = append(p.donations, donation{donor.ref.input(), i}), donatedBytes+t.Bytes()
			donor.ref = 0
		}
	}
	launch.Bytes = r.Memory.Held - donatedBytes
	r.Memory.Allocated -= donatedBytes
	r.Memory.Peak = max(r.Memory.Peak, launch.Bytes)
	for i, v := range outputs {
		v.cell = launch.Outputs[i]
	}
	vacateUnused(inputs)
}

func addUsers(nodes []node, count int32) {
	for i := range nodes {
		for _, operand := range nodes[i].operands {
			operand.users += count
		}
	}
}

func eachOutput(nodes []node, visit func(*Value)) {
	for i := range nodes {
		for j := range nodes[i].outputs {
			visit(&nodes[i].outputs[j])
		}
	}
}

func clearRefs(nodes []node, inputs []*Value) {
	eachOutput(nodes, func(v *Value) { v.ref = 0 })
	for _, input := range inputs {
		input.ref = 0
	}
}

// donor returns the input whose place v has taken, if nothing else needs its memory.
func (v *Value) donor() *Value {
	old := v.replaces
	for old != nil && old.cell == nil {
		old = old.replaces
	}
	if old == nil || !old.ref.isInput() || old.users > 0 {
		return nil
	}
	return old
}

// addNumbers packs the true sizes, and then the numbers of each kernel. It returns scratch, which it may have grown.
func (l *Launch) addNumbers(nodes []node, sizes []int, scratch []byte) []byte {
	for _, size := range sizes {
		scratch = binary.LittleEndian.AppendUint32(scratch, uint32(size))
	}
	l.Sites, l.Calls = make([]int32, len(nodes)), make([]Position, len(nodes))
	for i := range nodes {
		n := &nodes[i]
		for j, number := range n.numbers {
			size := len(scratch) + n.kernel.numberBytes[j]
			scratch = binary.LittleEndian.AppendUint64(scratch, number)[:size]
		}
		l.MayFail = append(l.MayFail, n.mayFail...)
		l.Sites[i], l.Calls[i] = n.site, n.call
	}
	l.Numbers = slices.Clone(scratch)
	return scratch
}
