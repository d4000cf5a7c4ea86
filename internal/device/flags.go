package device

import (
	"slices"

	"torchtpu-go/internal/fault"
)

// Asking the device whether an index was valid would make Python wait. So the answer, a launch's flags, stays on the device until
// the script waits anyway. Flags are applied in order, so each later launch waits in Queue.unchecked too, though it has ended.

// This only bounds what a loop that never waits can pile up.
const maxUnchecked = 1 << 10

// collectFlags deals with those of a job that has just ended. They are left unread only if a check is in doubt.
func (q *Queue) collectFlags(j *job, failure error) {
	wasRunning := j.state == running
	if j.state = ended; !wasRunning {
		return
	}
	switch {
	case failure != nil || len(j.MayFail) == 0:
	case q.compiler.Verifies:
		j.flags = make([]byte, len(j.MayFail))
		if err := j.execution.readFlags(j.flags); err != nil {
			j.Failure = err
		}
		for i, flag := range j.flags {
			if flag != 0 && !j.MayFail[i] {
				j.Failure = fault.Stale("proof that the checks in %v pass", j.Exact.Ops())
			}
		}
	case slices.Contains(j.MayFail, true):
		j.state = unread
		return
	}
	j.execution.flags.Release()
}

// applyFlags finds the failures of the ended jobs that no unread flags come before. It needs the lock.
func (q *Queue) applyFlags() {
	count := 0
	for ; count < len(q.unchecked) && q.unchecked[count].state == ended; count++ {
		j := q.unchecked[count]
		if j.Batch.IsDoubtful || q.compiler.Verifies {
			j.ApplyFlags(j.flags, j.flagsErr)
		}
		if j.isLast {
			j.Batch.IsChecked.Store(true)
		}
	}
	q.unchecked = slices.Delete(q.unchecked, 0, count)
}

// ReadFlags finds the failures of all the launches that have ended. It must be called without the recording lock.
func (q *Queue) ReadFlags() { q.readFlagsWhile(func() bool { return true }) }

// readFlagsWhile reads those of the ended jobs in order, for as long as a condition holds under the lock.
func (q *Queue) readFlagsWhile(isNeeded func() bool) {
	q.lock.Lock()
	defer q.lock.Unlock()
	for len(q.unchecked) > 0 && isNeeded() {
		j := q.unchecked[0]
		cell, flags := j.execution.flags.Hold(), make([]byte, len(j.MayFail))
		q.lock.Unlock()
		err := j.execution.readFlags(flags)
		cell.Release()
		// Another thread may have read them meanwhile.
		if q.lock.Lock(); j.state == unread {
			j.state, j.flags, j.flagsErr = ended, flags, err
			cell.Release()
			q.applyFlags()
		}
	}
}
