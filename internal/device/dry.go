package device

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/tape"
)

// Neither of these is tuned.
const (
	// A dry run leaves out arrays from this size, so that it needs no memory for a model.
	skippedBytes = 1 << 20
	// After this many reads of what it has not computed, a loop seems to wait for a value.
	maxMadeUpReads = 2048
)

var errNotRun = errors.New("this tensor has no values: it was computed or updated in a dry run")

// Dry is a device that compiles and runs nothing. Tensors that have their values keep them, on the queue behind it.
type Dry struct {
	*Queue
	// KeepsIntegers lets small work on integers run. Ranks check each other and exchange objects by such.
	KeepsIntegers bool
	madeUpReads   atomic.Int32
}

func (d *Dry) Submit(l *outcome.Launch) Submitted {
	// What a dry run holds takes no memory.
	if l.Bytes = 0; d.KeepsIntegers && hasOnlyKnownIntegers(l) {
		return d.Queue.Submit(l)
	}
	skipped := *l
	if part := d.integersOf(l); part != nil {
		skipped.Outputs = slices.DeleteFunc(slices.Clone(l.Outputs), func(c *tape.Cell) bool { return slices.Contains(part.Outputs, c) })
		d.Queue.Submit(part)
	}
	for _, output := range skipped.Outputs {
		output.IsSkipped = true
	}
	settleCells(&skipped, errNotRun)
	if l.Failure != nil {
		l.Batch.Span.Fail(l.Batch.First, l.Failure)
	}
	return Submitted{}
}

func hasOnlyKnownIntegers(l *outcome.Launch) bool {
	// A collective within a larger program needs the other ranks' devices.
	if l.Collective != nil && len(l.Program.Kernels) > 1 {
		return false
	}
	return !slices.ContainsFunc(slices.Concat(l.Inputs, l.Outputs), func(c *tape.Cell) bool { return c.IsSkipped || !isSmallInteger(c.Type) })
}

func isSmallInteger(t hlo.Type) bool { return !t.DType.IsInexact() && t.Bytes() < skippedBytes }

// integersOf returns a launch for those of another's outputs that follow from known integers alone, or nil. A model may read one to
// choose its way, as Transformers does to learn whether attention needs a mask, and a zero would have the wrong way planned.
func (d *Dry) integersOf(l *outcome.Launch) *outcome.Launch {
	if !d.KeepsIntegers || l.IsUpkeep() || !slices.ContainsFunc(l.Program.Results, isSmallInteger) {
		return nil
	}
	var work tape.Work
	var outputs []program.ID
	work.Graph, outputs = l.Program.Graph(l.Numbers)
	isKnown := make([]bool, len(work.Types))
	for i, c := range l.Inputs {
		isKnown[i] = !c.IsSkipped && isSmallInteger(c.Type)
	}
	for _, n := range work.Nodes {
		follows := n.Kernel.Collective == nil && !slices.ContainsFunc(n.Operands, func(id program.ID) bool { return !isKnown[id] })
		for id := n.First; id < n.End(); id++ {
			isKnown[id] = follows && isSmallInteger(work.Types[id])
		}
	}
	work.Facts = make([]tape.Fact, len(work.Types))
	for i, n := range work.Nodes {
		if !slices.Contains(isKnown[n.First:n.End()], true) {
			work.Nodes[i].Kernel = nil
		}
	}
	for _, id := range outputs {
		if isKnown[id] {
			work.Facts[id].Holders++
		}
	}
	planned := schedule.Plan(&work, nil, schedule.Policy{Cut: schedule.Whole, Count: len(work.Nodes)}).Launches[0]
	if len(planned.Outputs) == 0 {
		return nil
	}
	part := &outcome.Launch{Program: planned.Program, Exact: planned.Program, Numbers: planned.Numbers, Batch: l.Batch}
	for _, id := range planned.Inputs {
		part.Inputs = append(part.Inputs, l.Inputs[id].Hold())
	}
	for _, id := range planned.Outputs {
		part.Outputs = append(part.Outputs, l.Outputs[slices.Index(outputs, id)])
	}
	for _, i := range planned.Nodes {
		part.Calls, part.MayFail = append(part.Calls, l.Calls[i]), append(part.MayFail, make([]bool, len(work.Nodes[i].Kernel.Checks))...)
	}
	return part
}

func (d *Dry) Merge(*outcome.Launch) (Submitted, bool) { return Submitted{}, true }

func (d *Dry) Reserve(int, int) error { return nil }

func (d *Dry) Spare(int) int { return math.MaxInt / 2 }

func (d *Dry) Upload(c *tape.Cell, data []byte) error {
	if len(data) < skippedBytes {
		return d.Queue.Upload(c, data)
	}
	c.Err, c.IsSkipped = errNotRun, true
	return nil
}

func (d *Dry) MakesUp(c *tape.Cell) bool { return c.IsSkipped }

func (d *Dry) Download(c *tape.Cell, t hlo.Type, data []byte) error {
	if !c.IsSkipped {
		return d.Queue.Download(c, t, data)
	}
	if clear(data); d.madeUpReads.Add(1) <= maxMadeUpReads {
		return nil
	}
	d.NoteProgress()
	return fault.New(fault.Runtime, "a dry run has read %d values with no optimizer step between them. Its reads give zeros, "+
		"so a loop that waits for a value, as generate does, would never end: run it without the dry mode", maxMadeUpReads)
}

// NoteProgress says that an optimizer has stepped, so that the loop is not waiting for a value.
func (d *Dry) NoteProgress() { d.madeUpReads.Store(0) }
