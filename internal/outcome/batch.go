package outcome

import (
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/tape"
)

// Batch is the launches of one schedule, or of a whole transaction. One call may be spread over several of them, and a buffer
// that one has been donated is gone. So the device makes sure that all of them can run before it issues the first.
type Batch struct {
	Span     *tape.Span
	Launches []*Launch
	// Its calls lie from First to Last.
	First, Last tape.Position
	// IsOneCall marks a transaction or a replay.
	IsOneCall bool
	// IsDoubtful says that flags must be read to know whether its calls have failed.
	IsDoubtful bool
	// HasFailed says that a launch has failed after it was issued. The device sets it before End.
	HasFailed bool
	// IsChecked says that the flags of all its launches have been applied.
	IsChecked atomic.Bool

	// writes keep the buffers that its calls have overwritten. Whoever sets isClaimed releases them.
	writes    []write
	isClaimed atomic.Bool
	// spares holds the overwritten values that were computed only because a launch ran in pieces.
	spares     map[*tape.Value]*tape.Cell
	sparesLock sync.Mutex
	// The rest needs the recording lock. isQueued says that the device has launches of it to run, and isOver that it
	// and all earlier batches of its thread are known to have been checked.
	isQueued, isOver bool
}

// write is one that has been cut.
type write struct {
	tape.Write
	// cell is a hold on the buffer of the old value.
	cell *tape.Cell
}

// End says that the batch's launches have ended. Unless its writes may have to be undone, it frees what they overwrote.
func (b *Batch) End() {
	if !b.HasFailed && b.Span.FailedAt() > b.Last && !b.isClaimed.Swap(true) {
		b.release()
	}
}

func (b *Batch) release() {
	for i := range b.writes {
		if cell := b.writes[i].cell; cell != nil {
			cell.Release()
		}
	}
	b.sparesLock.Lock()
	defer b.sparesLock.Unlock()
	for _, cell := range b.spares {
		cell.Release()
	}
	b.writes, b.spares = nil, nil
}

// AddSpare takes over the hold on a cell for one of a launch's Overwritten.
func (b *Batch) AddSpare(v *tape.Value, c *tape.Cell) {
	b.sparesLock.Lock()
	defer b.sparesLock.Unlock()
	if b.spares == nil {
		b.spares = map[*tape.Value]*tape.Cell{}
	}
	b.spares[v] = c
}

// add takes a write that retains its old value, and holds only that value's buffer from now on.
func (b *Batch) add(w tape.Write) {
	held := write{Write: w}
	if old := w.Old; old != nil {
		if old.IsResident() {
			held.cell = old.Cell.Use()
		}
		old.Release()
	}
	b.include(w.At)
	b.writes = append(b.writes, held)
}

func (b *Batch) include(call tape.Position) { b.First, b.Last = min(b.First, call), max(b.Last, call) }
