package outcome

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/tape"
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

// retention is a write that retains a value, in case the check of an earlier call has failed.
type retention struct {
	tape.Write
	// kept is Old, or else Next, if that is Old unchanged whenever the one check in doubt has failed.
	kept *tape.Value
	// doubt is the batch of the last check in doubt. It is nil if the write waits only for the end of its transaction.
	doubt *Batch
}

// Journal is what must be remembered of one thread's calls, until they are known to stand.
type Journal struct {
	*tape.Thread
	memory *tape.Memory
	// issue hands a batch to the device, and reports whether that will End it.
	issue     func(*Batch) bool
	mostBytes int
	unsettled
}

// unsettled is the part of a journal that starts again with each span.
type unsettled struct {
	// open is the batch that is being cut, and batches holds those that have been issued and are not known to stand.
	open    *Batch
	batches []*Batch
	// standing is the last call that is.
	standing tape.Position
	// begun holds the transactions that are not.
	begun []transaction

	retained      []retention
	retainedBytes int
	// doubts holds the pending calls that may turn out to have failed once they have run. lastDoubt is the last such
	// that has been launched, and doubt is its batch.
	doubts    []tape.Position
	lastDoubt tape.Position
	doubt     *Batch
	// isFull asks the thread to wait for its launches, and isFinal says that no earlier call than the span's can have failed.
	isFull, isFinal bool
}

// NewJournal returns that of a new thread, on a device with the given limit on its memory.
func NewJournal(thread int, memory *tape.Memory, limit int, issue func(*Batch) bool) *Journal {
	return &Journal{Thread: &tape.Thread{ID: thread, Span: &tape.Span{}}, memory: memory, issue: issue, mostBytes: min(maxRetainedBytes, limit/16)}
}

// Prepare comes before a schedule is planned. It says of each pending write whether its old value must be kept. othersDoubt
// says whether any other thread has a check in doubt.
func (j *Journal) Prepare(othersDoubt bool) {
	nodes := j.Unbounded()
	for i := range nodes {
		bound(&nodes[i])
	}
	j.doubts = j.doubts[:0]
	for i := range j.Nodes {
		if n := &j.Nodes[i]; (othersDoubt || n.MayFail != nil) && j.isInDoubt(n) {
			j.doubts = append(j.doubts, n.At)
		}
	}
	// The writes to storages that have since been freed are forgotten, so that their temporaries die.
	kept := 0
	for i := range j.Writes {
		w := &j.Writes[i]
		if w.Storage.Bytes() == 0 {
			if w.Old != nil {
				w.Old.Release()
			}
			continue
		}
		value, _, isRetained := j.retentionOf(w, nil)
		if w.KeepsOld = isRetained && value == w.Old; kept < i {
			j.Writes[kept] = *w
		}
		kept++
	}
	j.Writes = slices.Delete(j.Writes, kept, len(j.Writes))
}

// isInDoubt reports whether a node has a check that may fail, or takes another thread's value that may turn out to be void.
func (j *Journal) isInDoubt(n *tape.Node) bool {
	takesDoubt := false
	for _, v := range n.Operands {
		from := v.Made.Span
		takesDoubt = takesDoubt || from != j.Span && from != nil && from.FirstDoubt != 0 && from.FirstDoubt <= v.Made.At
	}
	if n.Kernel == nil || !slices.Contains(n.MayFail, true) {
		return takesDoubt
	}
	for _, output := range n.Kernel.Restored {
		n.Outputs[output].IsRestoring = !takesDoubt
	}
	return true
}

// retentionOf returns what a write must retain once it is cut into a batch, if anything.
func (j *Journal) retentionOf(w *tape.Write, b *Batch) (kept *tape.Value, doubt *Batch, isRetained bool) {
	since := w.Since.Within(j.Span)
	from, _ := slices.BinarySearch(j.doubts, since+1)
	to, _ := slices.BinarySearch(j.doubts, w.At+1)
	switch {
	case w.Old != nil && w.Old.IsDropped():
		// It has no buffer that a batch could hold.
		return w.Old, b, true
	case to-from == 1 && j.lastDoubt <= since && w.Next.IsRestoring && j.Transaction == 0:
		return w.Next, b, true
	case to > from:
		return w.Old, b, true
	case j.lastDoubt > since:
		return w.Old, j.doubt, true
	}
	// A transaction may have to be issued before its end, and a value with no buffer could not be retained then.
	return w.Old, nil, w.At == j.Transaction && w.Old != nil && w.Old.Cell == nil
}

// Cut comes once a schedule has taken the first count nodes, and the dead ones have been dropped. It moves their
// writes to the open batch, or else retains them. bind is then to Add the launches.
func (j *Journal) Cut(count int, isOneCall bool, bind func()) {
	b := j.batch()
	b.IsOneCall = isOneCall
	first, taken := len(b.writes), 0
	for ; taken < len(j.Writes) && j.Writes[taken].After <= count; taken++ {
		w := &j.Writes[taken]
		b.include(w.At)
		if kept, doubt, isRetained := j.retentionOf(w, b); isRetained {
			if j.retain(retention{*w, kept, doubt}); kept == w.Old {
				continue
			}
			kept.Retain()
		}
		b.add(*w)
	}
	j.Writes = slices.Delete(j.Writes, 0, taken)
	for i := range j.Nodes[:count] {
		if n := &j.Nodes[i]; n.Kernel != nil {
			b.include(n.At)
			if _, isInDoubt := slices.BinarySearch(j.doubts, n.At); isInDoubt {
				b.IsDoubtful, j.doubt, j.lastDoubt, j.Span.FirstDoubt = true, b, n.At, cmp.Or(j.Span.FirstDoubt, n.At)
			}
		}
	}
	bind()
	for i := first; i < len(b.writes); i++ {
		// No launch of the batch has been issued, so each cell that one of them fills is still held.
		if w := &b.writes[i]; w.cell == nil && w.Old != nil && w.Old.Cell != nil {
			w.cell = w.Old.Cell.Use()
		}
	}
	if j.Calls++; j.Transaction == 0 {
		j.issueOpen()
	}
}

// Add puts a launch in the open batch. In a transaction, nothing else may use its cells before it is issued.
func (j *Journal) Add(l *Launch) {
	l.Batch, j.open.Launches = j.open, append(j.open.Launches, l)
	if j.Transaction != 0 {
		l.markCells(j.Thread)
	}
}

func (j *Journal) batch() *Batch {
	if j.open == nil {
		j.open = &Batch{Span: j.Span, First: tape.Never}
	}
	return j.open
}

func (j *Journal) issueOpen() {
	b := j.open
	if b == nil {
		return
	}
	j.open, b.isQueued = nil, len(b.Launches) > 0 && j.issue(b)
	j.batches = append(j.batches, b)
	j.trim()
	j.isFull = j.retainedBytes+j.unqueuedBytes() > j.mostBytes || max(len(j.retained), len(j.batches)) > maxUnsettled
}

// IsFull reports whether the thread retains so much that it should wait for its launches, and Settle.
func (j *Journal) IsFull() bool { return j.isFull && j.Transaction == 0 }

func (j *Journal) retain(kept retention) {
	j.retained, j.retainedBytes = append(j.retained, kept), j.retainedBytes+kept.bytes()
}

func (kept *retention) bytes() int {
	if kept.kept == nil {
		return 0
	}
	return kept.kept.Type.Bytes()
}

// forget ends the retentions that match. Their values are left for the caller to release.
func (j *Journal) forget(matches func(*retention) bool) (forgotten []retention) {
	j.retained = slices.DeleteFunc(j.retained, func(kept retention) bool {
		if !matches(&kept) {
			return false
		}
		forgotten, j.retainedBytes = append(forgotten, kept), j.retainedBytes-kept.bytes()
		return true
	})
	return forgotten
}

// unqueuedBytes returns what is held by the latest writes that needed no launch, such as uploads.
func (j *Journal) unqueuedBytes() (bytes int) {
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
func (j *Journal) trim() {
	count := 0
	for _, b := range j.batches {
		if b.isQueued && !b.IsChecked.Load() {
			break
		}
		if b.End(); b.HasFailed || b.Last >= j.Span.FailedAt() {
			break
		}
		b.isOver, b.Launches, j.standing, count = true, nil, max(j.standing, b.Last), count+1
	}
	j.batches = slices.Delete(j.batches, 0, count)
}
