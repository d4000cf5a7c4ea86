package outcome

import (
	"errors"
	"slices"

	"torchtpu-go/internal/tape"
)

// An optimizer's step happens whole or not at all, though it is many calls and may be many programs. So it is a transaction:
// its calls share one position, and its launches are held back as one batch until it ends. They donate as usual, since
// the device makes sure of a whole batch before it issues any of it.

// ErrAbandoned is the failure of a transaction that Python has given up.
var ErrAbandoned = errors.New("the optimizer's step did not end")

type transaction struct {
	id int
	at tape.Position
}

// Begin makes the thread's calls one, until Commit. id comes back in a Raised.
func (j *Journal) Begin(id int) {
	j.Calls += 2
	j.Transaction, j.begun = j.Calls, append(j.begun, transaction{id, j.Calls})
}

// HasWork reports whether the open transaction has recorded or written anything.
func (j *Journal) HasWork() bool { return j.Transaction != 0 && j.Calls > j.Transaction }

// HasWrites reports whether the open transaction has changed a storage that is older than it.
func (j *Journal) HasWrites() bool {
	return slices.ContainsFunc(j.Writes, func(w tape.Write) bool { return w.At == j.Transaction }) ||
		j.open != nil && slices.ContainsFunc(j.open.writes, func(w write) bool { return w.At == j.Transaction }) ||
		slices.ContainsFunc(j.retained, func(kept retention) bool { return kept.At == j.Transaction })
}

// Commit issues the open transaction, if there is one. flush cuts what it has left pending, unless nothing else of it has been cut.
func (j *Journal) Commit(flush func()) {
	if j.Transaction == 0 {
		return
	}
	if j.open != nil || len(j.retained) > 0 {
		flush()
	}
	for _, kept := range j.forget(func(kept *retention) bool { return kept.doubt == nil }) {
		j.batch().add(kept.Write)
	}
	j.Transaction, j.Calls = 0, j.Calls+1
	j.letGo()
}

// OldestTransaction returns the id of the first that may yet be undone, or zero.
func (j *Journal) OldestTransaction() int {
	j.trim()
	j.begun = slices.DeleteFunc(j.begun, func(t transaction) bool {
		// Some of its batches may stand while others do not yet, so it takes a later call, or nothing left to run.
		return t.at < j.standing || len(j.batches)+len(j.Nodes) == 0 && t.at < j.Span.FailedAt()
	})
	return j.firstTransactionFrom(0)
}

func (j *Journal) firstTransactionFrom(at tape.Position) int {
	if i := slices.IndexFunc(j.begun, func(t transaction) bool { return t.at >= at }); i >= 0 {
		return j.begun[i].id
	}
	return 0
}

func (j *Journal) letGo() {
	if j.open != nil {
		for _, l := range j.open.Launches {
			l.markCells(nil)
		}
	}
	j.issueOpen()
}

func (l *Launch) markCells(holder *tape.Thread) {
	for _, cells := range [][]*tape.Cell{l.Inputs, l.Outputs} {
		for _, cell := range cells {
			cell.HeldBackBy = holder
		}
	}
}

// IssueEarly issues what has been cut of an open transaction, since something must wait for it. It may still fail, so the
// values that it has overwritten are retained, and not donated after all.
func (j *Journal) IssueEarly() {
	b := j.open
	if b == nil {
		return
	}
	isKept := map[*tape.Cell]bool{}
	b.writes = slices.DeleteFunc(b.writes, func(w write) bool {
		if w.At != j.Transaction {
			return false
		}
		if w.cell != nil {
			j.memory.Revive(w.Old, w.cell)
			isKept[w.cell] = true
			w.cell.Release()
		}
		j.retain(retention{w.Write, w.Old, nil})
		return true
	})
	keptBytes := 0
	for _, l := range b.Launches {
		keptBytes += l.withhold(isKept)
		l.Bytes += keptBytes
	}
	j.memory.NotePeak()
	j.letGo()
}
