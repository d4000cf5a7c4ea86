package device

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/graph"
)

// A plugin may refuse a launch that was admitted, for it knows more of its memory than we do. If that launch is the second
// half of a step, the first half has been donated its weights, and the step can no longer be undone. So it is finished
// instead: the rest of its batch is kept, and tried again before anything else runs or reads its results.

// arrears holds the jobs that the plugin has yet to accept, in order. Each holds its cells and its executable.
type arrears struct {
	lock sync.Mutex
	jobs []*job
	// exist says whether there are any, and needs no lock.
	exist atomic.Bool
}

// cannotBeUndone reports whether an earlier launch of the job's batch has been donated a buffer for one of the job's calls.
func (q *queue) cannotBeUndone(j *job) bool {
	b := j.Batch
	// A verdict or another rank cannot wait for a later try.
	return slices.Min(j.Calls) <= q.donatedThrough && !b.IsDoubtful && !q.hasCollectives
}

// owe keeps a job for later.
func (a *arrears) owe(j *job) {
	for _, cell := range slices.Concat(j.Inputs, j.Outputs) {
		cell.Hold()
	}
	a.lock.Lock()
	defer a.lock.Unlock()
	kept := &job{Launch: j.Launch, entry: j.entry, executable: j.executable, wholeErr: j.wholeErr, pieces: j.pieces}
	a.jobs, j.isOwed = append(a.jobs, kept), true
	a.exist.Store(true)
}

// repay runs the jobs in arrears to their end. If one is refused again, it says why.
func (q *queue) repay() error {
	a := &q.arrears
	if !a.exist.Load() {
		return nil
	}
	a.lock.Lock()
	defer a.lock.Unlock()
	for len(a.jobs) > 0 {
		j := a.jobs[0]
		if j.IsAside() {
			j.err = q.runAside(j)
		} else if err := q.runAll(j); err != nil {
			return errInArrears(err)
		}
		if j.execution != nil {
			j.execution.verdict.Destroy()
		}
		j.settleCells()
		// A failure from here on is the plugin's, and a read of the results finds it.
		_ = q.await(j)
		a.jobs = slices.Delete(a.jobs, 0, 1)
	}
	a.exist.Store(false)
	return nil
}

// repayFor is repay for a read. It fails only if the cell is still to be filled.
func (q *queue) repayFor(c *graph.Cell) error {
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
func (q *queue) runAll(j *job) (err error) {
	if j.wholeErr != nil || q.launch(j) != nil {
		j.pieceVerdict, err = j.RunAllInPieces(&pieceRunner{queue: q}, j.pieces)
	}
	return err
}

func errInArrears(refusal error) error {
	return fmt.Errorf("%w. The call that was under way is finished at the next use of the device", refusal)
}
