package outcome

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/tape"
)

// Raised is a failure as its thread is given it.
type Raised struct {
	Err error
	// FirstTransaction is the id of the thread's first that has not happened, or zero. None of its later ones has.
	FirstTransaction int
	// HasGradients says that a backward pass was among the void calls.
	HasGradients bool
}

func (r *Raised) Error() string { return r.Err.Error() }
func (r *Raised) Unwrap() error { return r.Err }

// IsIdle reports whether the thread has no work that is pending, or not known to stand or to be void.
func (j *Journal) IsIdle() bool {
	return len(j.Nodes)+len(j.Writes)+len(j.batches)+len(j.retained) == 0 && j.Transaction == 0
}

// HasFinalError reports whether Settle has found the thread's first failure.
func (j *Journal) HasFinalError() bool { return j.isFinal }

// TakeError gives the thread that error, once its pending calls have been cut. Its later calls count again.
func (j *Journal) TakeError() error {
	j.IssueEarly()
	j.Settle()
	f := j.Span.Failure()
	raised := &Raised{f.Error(), j.firstTransactionFrom(f.At), j.LastBackward >= f.At}
	j.Span.Meet()
	j.Span.FirstDoubt, j.Span.Awaited = 0, tape.Never
	j.Span, j.LastBackward, j.Transaction, j.unsettled = &tape.Span{}, 0, 0, unsettled{}
	return raised
}

// Settle acts on what the device has found out: it releases what is no longer in doubt, and undoes the writes of void calls.
// It comes only after a wait, since what it releases decides what later launches donate.
func (j *Journal) Settle() {
	j.trim()
	j.isFull = false
	if failedAt := j.Span.FailedAt(); failedAt != tape.Never {
		mayFailEarlier := func(b *Batch) bool { return b.isQueued && b.First <= failedAt && !b.IsChecked.Load() }
		if j.isFinal = j.isFinal || !slices.ContainsFunc(j.batches, mayFailEarlier); j.isFinal {
			j.undo(failedAt)
		}
		return
	}
	if cleared := j.forget(func(kept *retention) bool { return kept.At != j.Transaction && kept.doubt.isOver }); cleared != nil {
		// The plugin may still refuse a launch that comes before one of these writes, so their old buffers are held.
		b := &Batch{Span: j.Span, First: tape.Never}
		for _, kept := range cleared {
			if kept.kept == kept.Next {
				kept.Next.Release()
			} else {
				b.add(kept.Write)
			}
		}
		j.batches = append(j.batches, b)
		j.trim()
	}
	if j.doubt != nil && j.doubt.isOver {
		j.doubt, j.lastDoubt, j.Span.FirstDoubt = nil, 0, 0
	}
}

// undoing is a write that retains its old value. hasFailed says that its launch failed after it was issued.
type undoing struct {
	tape.Write
	hasFailed bool
}

// undo gives each storage the value that it had before the first void call.
func (j *Journal) undo(failedAt tape.Position) {
	var writes []undoing
	for _, w := range j.Writes {
		writes = append(writes, undoing{Write: w})
	}
	j.Writes = slices.Delete(j.Writes, 0, len(j.Writes))
	batches := slices.DeleteFunc(j.batches, func(b *Batch) bool { return b.isClaimed.Swap(true) })
	for _, b := range batches {
		writes = j.appendRevived(writes, b, failedAt)
	}
	for _, kept := range j.forget(func(*retention) bool { return true }) {
		if next := kept.Next; kept.kept == next {
			// If the kernel has run, it has left the old elements in its result.
			if kept.At != failedAt || kept.Since.IsVoid() || next.Cell.Err != nil || slices.ContainsFunc(writes, func(w undoing) bool { return w.Next == next }) {
				next.Release()
				continue
			}
			kept.Old, next.Made = next, kept.Since
			next.Cell.IsRestored.Store(true)
		}
		writes = append(writes, undoing{Write: kept.Write})
	}
	slices.SortStableFunc(writes, func(a, b undoing) int { return cmp.Compare(b.At, a.At) })
	for _, w := range writes {
		if isUndone := w.At >= failedAt || w.hasFailed && w.Storage.Value() == w.Next; isUndone && !w.Since.IsVoid() && w.Storage.Bytes() > 0 {
			w.Storage.Restore(w.Old)
		}
		if w.Old != nil {
			w.Old.Release()
		}
	}
	for _, b := range batches {
		b.release()
	}
	j.batches, j.doubt, j.lastDoubt = nil, nil, 0
}

// appendRevived appends the writes of a batch that may have to be undone, and whose old values can be had again.
func (j *Journal) appendRevived(writes []undoing, b *Batch, failedAt tape.Position) []undoing {
	hasEnded := b.First <= failedAt
	hasFailed := hasEnded && b.HasFailed
	for _, w := range b.writes {
		if w.At < failedAt && !hasFailed || w.Since.IsVoid() {
			continue
		}
		if w.cell == nil && hasEnded {
			w.cell = b.spares[w.Old]
		}
		if w.Old != nil {
			// A buffer that a launch has taken is lost, and the storage's void value stays.
			if w.cell == nil || w.cell.Err != nil || w.cell.IsTaken.Load() {
				continue
			}
			j.memory.Revive(w.Old, w.cell)
		}
		writes = append(writes, undoing{w.Write, hasFailed})
	}
	return writes
}
