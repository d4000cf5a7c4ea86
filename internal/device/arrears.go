package device

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/tape"
)

// A plugin may refuse a launch that was admitted, for it knows more of its memory than we do. If that launch is the second
// half of a transaction, the first half has been donated its weights, and it can no longer be undone. So it is finished
// instead: the rest of its batch is kept, and tried again before anything else runs or reads its results.

// arrears holds the jobs that the plugin has yet to accept, in order. Each holds its cells and its executable.
type arrears struct {
	lock sync.Mutex
	jobs []*job
	// exist says whether there are any, and needs no lock.
	exist atomic.Bool
}

// cannotBeUndone reports whether an earlier launch of a batch has been donated a buffer for a call.
func (q *Queue) cannotBeUndone(b *outcome.Batch, call tape.Position) bool {
	// A check in doubt or another rank cannot wait for a later try.
	return call <= q.donatedThrough && !b.IsDoubtful && !q.hasCollectives
}

// owe keeps a job for later.
func (a *arrears) owe(j *job) {
	for _, cell := range slices.Concat(j.Inputs, j.Outputs) {
		cell.Hold()
	}
	a.lock.Lock()
	defer a.lock.Unlock()
	kept := &job{Launch: j.Launch, entry: j.entry, executable: j.executable, wholeErr: j.wholeErr, pieces: j.pieces}
	a.jobs, j.state = append(a.jobs, kept), owed
	a.exist.Store(true)
}

// repay runs the jobs in arrears to their end. If one is refused again, it says why.
func (q *Queue) repay() error {
	a := &q.arrears
	if !a.exist.Load() {
		return nil
	}
	a.lock.Lock()
	defer a.lock.Unlock()
	for len(a.jobs) > 0 {
		j := a.jobs[0]
		var err error
		switch {
		case j.Recomputes:
			err = q.recompute(j)
		case j.IsUpkeep():
			j.err = q.runRepadding(j)
		default:
			err = q.runAll(j)
		}
		if err != nil {
			return errInArrears(err)
		}
		if j.state == running {
			j.execution.flags.Release()
		}
		settleCells(j.Launch, j.err)
		// A failure from here on is the plugin's, and a read of the results finds it.
		_ = q.await(j)
		a.jobs = slices.Delete(a.jobs, 0, 1)
	}
	a.exist.Store(false)
	return nil
}

// repayFor is repay for a read. It fails only if the cell is still to be filled.
func (q *Queue) repayFor(c *tape.Cell) error {
	err := q.repay()
	if err == nil {
		return nil
	}
	q.arrears.lock.Lock()
	defer q.arrears.lock.Unlock()
	if slices.ContainsFunc(q.arrears.jobs, func(j *job) bool { return slices.Contains(j.Outputs, c) }) {
		return err
	}
	return nil
}

// runAll issues all of a job's calls, whole or in pieces, or else none.
func (q *Queue) runAll(j *job) (err error) {
	if j.wholeErr != nil || q.launch(j) != nil {
		j.flags, err = runAllInPieces(j.Launch, q.runner(nil), j.pieces)
	}
	return err
}

func errInArrears(refusal error) error {
	return fmt.Errorf("%w. The call that was under way is finished at the next use of the device", refusal)
}
