package graph

import (
	"cmp"
	"errors"
	"maps"
	"slices"
)

// A thread that has ended never takes its error, so only the latest threads' are kept.
const maxFailedThreads = 1 << 10

// Raised is a failure as its thread is given it.
type Raised struct {
	Err error
	// FirstStep is the id of the thread's first step that has not happened, or zero. None of its later steps has.
	FirstStep int
	// HasGradients says that a backward pass was among the void calls.
	HasGradients bool
}

func (r *Raised) Error() string { return r.Err.Error() }
func (r *Raised) Unwrap() error { return r.Err }

// Settle acts on what the device has found out: it releases what is no longer in doubt, and undoes the writes of void calls.
// It comes only after a wait, since what it releases decides what later launches donate.
func (r *Recorder) Settle() {
	for thread, j := range r.journals {
		j.settle(&r.Memory)
		if j != r.journal && j.isBlank() && !slices.ContainsFunc(r.parked, func(s sequence) bool { return s.thread == thread }) {
			delete(r.journals, thread)
		}
	}
	if len(r.journals) > maxFailedThreads {
		// PyTorch numbers threads upwards.
		for _, thread := range slices.Sorted(maps.Keys(r.journals))[:len(r.journals)-maxFailedThreads] {
			if j := r.journals[thread]; j != r.journal && j.isFinal && len(j.batches)+len(j.uncut) == 0 {
				delete(r.journals, thread)
			}
		}
	}
}

func (j *journal) isBlank() bool {
	return len(j.uncut)+len(j.batches)+len(j.retained) == 0 && j.step == 0 && j.span.FailedAt() == Never
}

func (j *journal) settle(memory *Memory) {
	j.trim()
	j.isFull = false
	if failedAt := j.span.FailedAt(); failedAt != Never {
		j.isFinal = j.isFinal || !slices.ContainsFunc(j.batches, func(b *Batch) bool { return b.isQueued && b.First <= failedAt && !b.isJudged.Load() })
		if j.isFinal {
			j.undo(failedAt, memory)
		}
		return
	}
	if cleared := j.forget(func(kept *retention) bool { return kept.at != j.step && kept.doubt.isOver }); cleared != nil {
		// The plugin may still refuse a launch that comes before one of these writes, so their old buffers are held.
		b := &Batch{Span: j.span, First: Never}
		for _, kept := range cleared {
			if kept.kept == kept.next {
				kept.release()
			} else {
				b.add(kept.write)
			}
		}
		j.batches = append(j.batches, b)
		j.trim()
	}
	if j.doubt != nil && j.doubt.isOver {
		j.doubt, j.lastDoubt, j.span.firstDoubt = nil, 0, 0
	}
}

func (kept *retention) release() {
	if kept.kept != nil {
		kept.kept.Release()
	}
}

// undo gives each storage the value that it had before the first void call.
func (j *journal) undo(failedAt Position, memory *Memory) {
	type undoing struct {
		write
		hasFailed bool
	}
	var writes []undoing
	for _, w := range j.uncut {
		writes = append(writes, undoing{write: w})
	}
	j.uncut = slices.Delete(j.uncut, 0, len(j.uncut))
	batches := slices.DeleteFunc(j.batches, func(b *Batch) bool { return b.isClaimed.Swap(true) })
	for _, b := range batches {
		hasEnded := b.First <= failedAt
		for _, w := range b.writes {
			hasFailed := hasEnded && b.HasFailed
			if w.at < failedAt && !hasFailed || w.since.isVoid() {
				continue
			}
			if w.cell == nil && hasEnded {
				w.cell = b.spares[w.old]
			}
			// A buffer that a launch has taken is lost, and the storage's void value stays.
			if w.old == nil || w.cell != nil && memory.revive(w.old, w.cell) {
				writes = append(writes, undoing{w, hasFailed})
			}
		}
	}
	for _, kept := range j.forget(func(*retention) bool { return true }) {
		if kept.kept == kept.next {
			// If the kernel has run, it has left the old elements in its result.
			if kept.at != failedAt || kept.since.isVoid() || kept.next.cell.Err != nil || slices.ContainsFunc(writes, func(w undoing) bool { return w.next == kept.next }) {
				kept.release()
				continue
			}
			kept.old, kept.next.made = kept.next, kept.since
			kept.next.cell.isRestored.Store(true)
		}
		writes = append(writes, undoing{write: kept.write})
	}
	slices.SortStableFunc(writes, func(a, b undoing) int { return cmp.Compare(b.at, a.at) })
	for _, w := range writes {
		if isUndone := w.at >= failedAt || w.hasFailed && w.slot.Value() == w.next; isUndone && !w.since.isVoid() && w.slot.Bytes() > 0 {
			w.slot.Restore(w.old)
		}
		if w.old != nil {
			w.old.Release()
		}
	}
	for _, b := range batches {
		b.release()
	}
	j.batches, j.doubt, j.lastDoubt = nil, nil, 0
}

// revive retains a value that may have had no users, given a cell that holds its elements. It fails if those are gone.
func (m *Memory) revive(v *Value, c *Cell) bool {
	if c.Err != nil || c.isTaken.Load() {
		return false
	}
	m.retainIn(v, c)
	return true
}

func (m *Memory) retainIn(v *Value, c *Cell) {
	if v.users == 0 {
		v.cell = m.hold(c)
	}
	v.Retain()
}

// HasFailed reports whether one of the present thread's calls is known to have failed.
func (r *Recorder) HasFailed() bool { return r.own().span.FailedAt() != Never }

// TakeError gives the present thread its error, if Settle has found it to be final. Its later calls count again.
func (r *Recorder) TakeError() error {
	j := r.own()
	if !j.isFinal {
		return nil
	}
	// The pending calls are void too. The device skips them, and tells the other ranks.
	r.Flush()
	r.issueEarly(j)
	j.settle(&r.Memory)
	f := j.span.failure.Load()
	raised := &Raised{f.Error(), j.firstStepFrom(f.At), j.lastBackward >= f.At}
	j.span.meet()
	j.span.firstDoubt, j.span.awaited = 0, Never
	*j = journal{span: &Span{}, calls: j.calls}
	return raised
}

// UnseenError returns the failures that no thread has been given.
func (r *Recorder) UnseenError() (err error) {
	for _, thread := range slices.Sorted(maps.Keys(r.journals)) {
		if span := r.journals[thread].span; span.FailedAt() != Never && !span.isMet.Load() {
			err = errors.Join(err, span.failure.Load().Error())
		}
	}
	return err
}

// IsMet reports whether another thread has met the present one's failure. That is when one that never reads is given it.
func (r *Recorder) IsMet() bool { return r.own().span.isMet.Load() }

// IsFull reports whether the present thread retains so much that it should wait for its launches, and Settle.
func (r *Recorder) IsFull() bool { return r.own().isFull && r.journal.step == 0 }

// MayBeUndone reports whether a storage's value is a write of another thread, which is yet to be awaited.
func (r *Recorder) MayBeUndone(v *Value) bool {
	return v.isWritten && v.made.span != nil && v.made.at > v.made.span.awaited && v.made.span != r.own().span
}

// Awaiting launches the calls of a value's thread. The caller is to wait for them and Settle, and then call awaited.
func (r *Recorder) Awaiting(v *Value) (awaited func()) {
	r.flushParked(func(s *sequence) bool { return s.thread == v.thread })
	r.IssueSteps()
	made := v.made
	return func() { made.span.awaited = max(made.span.awaited, made.at) }
}

// HasUnawaitedCalls reports whether a thread has made calls since it last called MarkAwaited.
func (r *Recorder) HasUnawaitedCalls(thread int) bool {
	j := r.journals[int32(thread)]
	return j != nil && j.calls > j.awaitedByItself && j.step == 0
}

// MarkAwaited notes that the present thread has looked for the failures of all its calls so far.
func (r *Recorder) MarkAwaited() { r.own().awaitedByItself = r.journal.calls }
