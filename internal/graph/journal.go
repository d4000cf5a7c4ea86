package graph

import (
	"cmp"
	"slices"
)

// To undo a write is to give its storage the old value again, so that value must last until the write is known to stand.
//
// Lack of memory and a failed compile are found before a batch is issued, when nothing has been donated. For those it is
// enough that a batch holds the old buffers until it has ended, and that changes no program.
//
// A failed check is found only afterwards. So while a check is in doubt, the journal retains what later calls overwrite,
// and those values are not donated. Bounds settle most checks on the host, and then nothing is retained.

const (
	// A thread waits for its checks once it retains this much, or a sixteenth of the device's memory. Neither figure is
	// tuned: they bound what a loop that never reads can pile up.
	maxRetainedBytes = 256 << 20
	maxUnsettled     = 1 << 12
)

// Slot is a storage, as far as the journal needs to know.
type Slot interface {
	// Bytes is zero once the storage has been freed.
	Bytes() int
	Value() *Value
	// Restore stores a value, which may be nil, without that counting as a write.
	Restore(*Value)
}

// Birth says when a storage was made.
type Birth struct{ stamp }

// write is one change of a storage.
type write struct {
	slot Slot
	// old is nil if the storage had never been written.
	old, next *Value
	// since is the call that made old, or else the storage, and at is that of the write.
	since stamp
	at    Position
	// after counts the pending nodes that come before the write, until it is cut.
	after int
	// cell is a hold on old's buffer, once the write is in a batch.
	cell *Cell
}

// retention is a write that retains a value, in case the check of an earlier call has failed.
type retention struct {
	write
	// kept is old, or else next, if next is old unchanged whenever the one check in doubt has failed.
	kept *Value
	// doubt is the batch of the last check in doubt. It is nil if the write waits only for the end of its step.
	doubt *Batch
}

// journal is what must be remembered of one thread's calls, until they are known to stand.
type journal struct {
	span *Span
	// calls counts those that have ended. lastBackward is the last that came from a backward pass, and awaitedByItself
	// the last whose failure the thread has looked for.
	calls, lastBackward, awaitedByItself Position
	// uncut holds the writes that have not been cut. Each retains its old value.
	uncut []write
	// open is the batch that is being cut, and batches holds those that have been issued and are not known to stand.
	open    *Batch
	batches []*Batch

	retained      []retention
	retainedBytes int
	// lastDoubt is the last launched call that may yet turn out to have failed a check, and doubt is its batch.
	lastDoubt Position
	doubt     *Batch
	// isFull asks the thread to wait for its launches, and isFinal says that no earlier call than the span's can have failed.
	isFull, isFinal bool

	steps
}

// own returns the present thread's journal.
func (r *Recorder) own() *journal {
	if r.journal == nil {
		if r.journal = r.journals[r.thread]; r.journal == nil {
			if r.journals == nil {
				r.journals = map[int32]*journal{}
			}
			r.journal = &journal{span: &Span{}}
			r.journals[r.thread] = r.journal
		}
	}
	return r.journal
}

// now returns the present call. The work of a trace or a capture is no call yet.
func (r *Recorder) now() stamp {
	if r.Submit == nil {
		return stamp{}
	}
	j := r.own()
	return stamp{j.span, cmp.Or(j.step, j.calls+1)}
}

// Birth returns that of a storage which is made now. It is void if the call before it is.
func (r *Recorder) Birth() Birth {
	born := r.now()
	if born.span != nil && r.journal.step == 0 {
		born.at--
	}
	return Birth{born}
}

// Stamp makes an adopted value a result of the present call.
func (r *Recorder) Stamp(v *Value) { v.made, v.cell.made, v.thread = r.now(), r.now(), r.thread }

// Overwrite is Replace for a write that may have to be undone. born is that of a storage with no value yet.
func (r *Recorder) Overwrite(slot Slot, old, next *Value, born Birth) {
	now, since := r.now(), born.stamp
	if old != nil {
		since = old.made
	}
	if now.span != nil && next != old {
		next.isWritten = since != now || old != nil && old.isWritten
		if since != now {
			if old != nil {
				old.Retain()
			}
			r.journal.uncut = append(r.journal.uncut, write{slot: slot, old: old, next: next, since: since, at: now.at, after: len(r.nodes)})
		}
	}
	r.Replace(old, next)
}

// dropFreed forgets the uncut writes to storages that have since been freed, so that their temporaries die.
func (j *journal) dropFreed() {
	j.uncut = slices.DeleteFunc(j.uncut, func(w write) bool {
		isFreed := w.slot.Bytes() == 0
		if isFreed && w.old != nil {
			w.old.Release()
		}
		return isFreed
	})
}

// decideWrites moves the writes among the first count nodes to the open batch, or else retains them.
func (r *Recorder) decideWrites(j *journal, count int) {
	b, earlierDoubt, earlierIn := j.open, j.lastDoubt, j.doubt
	doubts := r.findDoubts(j, r.nodes[:count])
	taken := 0
	for ; taken < len(j.uncut) && (count == len(r.nodes) || j.uncut[taken].after <= count); taken++ {
		w := j.uncut[taken]
		b.include(w.at)
		since := w.since.within(j.span)
		from, _ := slices.BinarySearch(doubts, since+1)
		to, _ := slices.BinarySearch(doubts, w.at+1)
		switch {
		case to-from == 1 && earlierDoubt <= since && w.next.restores && j.step == 0:
			w.next.Retain()
			j.retain(retention{w, w.next, b})
		case to > from:
			j.retain(retention{w, w.old, b})
			continue
		case earlierDoubt > since:
			j.retain(retention{w, w.old, earlierIn})
			continue
		case w.at == j.step && w.old != nil && w.old.cell == nil:
			// The step may have to be issued before its end, and a value with no buffer could not be retained then.
			j.retain(retention{w, w.old, nil})
			continue
		}
		b.add(w)
	}
	j.uncut = slices.Delete(j.uncut, 0, taken)
	for i := range j.uncut {
		j.uncut[i].after -= count
	}
}

// add takes a write that retains its old value, and holds only that value's buffer from now on.
func (b *Batch) add(w write) {
	if old := w.old; old != nil {
		if old.isOverwritten = old.cell == nil; !old.isOverwritten {
			w.cell = old.cell.Hold()
		}
		old.Release()
	}
	b.include(w.at)
	b.writes = append(b.writes, w)
}

func (b *Batch) include(call Position) { b.First, b.Last = min(b.First, call), max(b.Last, call) }

// findDoubts returns the calls among some nodes that may turn out to have failed once they have run, in order.
func (r *Recorder) findDoubts(j *journal, nodes []node) []Position {
	b, doubts, hasOthers := j.open, r.doubts[:0], len(r.journals) > 1
	for i := range nodes {
		n := &nodes[i]
		if n.dead {
			continue
		}
		b.include(n.call)
		n.bound()
		if hasOthers && slices.ContainsFunc(n.operands, j.doubts) {
			doubts = append(doubts, n.call)
		} else if slices.Contains(n.mayFail, true) {
			doubts = append(doubts, n.call)
			for _, output := range n.kernel.Restored {
				n.outputs[output].restores = true
			}
		}
	}
	if r.doubts = doubts; len(doubts) > 0 {
		b.IsDoubtful, j.doubt, j.lastDoubt, j.span.firstDoubt = true, b, doubts[len(doubts)-1], cmp.Or(j.span.firstDoubt, doubts[0])
	}
	return doubts
}

// doubts reports whether a value comes from another thread, and may turn out to be void.
func (j *journal) doubts(v *Value) bool {
	from := v.made.span
	return from != nil && from != j.span && from.firstDoubt != 0 && from.firstDoubt <= v.made.at
}

func (j *journal) retain(kept retention) {
	j.retained, j.retainedBytes = append(j.retained, kept), j.retainedBytes+kept.bytes()
}

func (kept *retention) bytes() int {
	if kept.kept == nil {
		return 0
	}
	return kept.kept.Type.Bytes()
}

// forget ends the retentions that match. Their values are left for the caller to release.
func (j *journal) forget(matches func(*retention) bool) (forgotten []retention) {
	j.retained = slices.DeleteFunc(j.retained, func(kept retention) bool {
		if !matches(&kept) {
			return false
		}
		forgotten, j.retainedBytes = append(forgotten, kept), j.retainedBytes-kept.bytes()
		return true
	})
	return forgotten
}

func (r *Recorder) mostRetainedBytes() int {
	return min(maxRetainedBytes, cmp.Or(r.MemoryLimit/16, maxRetainedBytes))
}

// unqueuedBytes returns what is held by the latest writes that needed no launch, such as uploads.
func (j *journal) unqueuedBytes() (bytes int) {
	for _, b := range slices.Backward(j.batches) {
		if b.isQueued {
			break
		}
		for i := range b.writes {
			if cell := b.writes[i].cell; cell != nil {
				bytes += cell.Type.Bytes()
			}
		}
	}
	return bytes
}

// trim drops the first batches, for as long as they are known to stand.
func (j *journal) trim() {
	count := 0
	for _, b := range j.batches {
		if b.isQueued && !b.isJudged.Load() {
			break
		}
		if b.End(); b.HasFailed || b.Last >= j.span.FailedAt() {
			break
		}
		b.isOver, b.Launches, j.standing, count = true, nil, max(j.standing, b.Last), count+1
	}
	j.batches = slices.Delete(j.batches, 0, count)
}
