package device

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/outcome"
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
	for _, output := range l.Outputs {
		output.IsSkipped = true
	}
	settleCells(l, errNotRun)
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
	return !slices.ContainsFunc(slices.Concat(l.Inputs, l.Outputs), func(c *tape.Cell) bool {
		return c.IsSkipped || c.Type.DType.IsInexact() || c.Type.Bytes() >= skippedBytes
	})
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
