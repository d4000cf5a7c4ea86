package device

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// A launch's verdict stays on the device until someone needs to know, and then travels with that read if it can.
// Faults spread in the order of launches, so each later launch waits in queue.unjudged too, though it has ended.

const (
	maxUnjudged = 1 << 10
	// maxCarried is the most verdicts that a read takes along. Each other count is another program.
	maxCarried = 8
)

// expectVerdict gives a job with checks a cell for its verdict. Someone must read it, unless all are known to pass.
func (d *Device) expectVerdict(j *job) {
	if len(j.Checks) == 0 {
		return
	}
	if d.hasUndone.Load() {
		// A value that was undone is not the one whose bounds were followed.
		j.MayFail = slices.Repeat([]bool{true}, len(j.Checks))
	}
	j.verdictCell = (&graph.Cell{Type: hlo.Type{DType: hlo.Uint8, Dims: []int{len(j.Checks)}}}).Hold()
	j.isUnread = j.MayFailFor(graph.AnyCaller)
}

// placeVerdict fills the cell of a job that has been issued, so that a parcel may count on it.
func (q *queue) placeVerdict(j *job) {
	switch cell := j.verdictCell; {
	case cell == nil:
	case j.execution != nil:
		cell.Buffer = j.execution.verdict
	default:
		verdict := make([]byte, len(j.Checks))
		if j.salvaged != nil {
			verdict = j.salvaged.Verdict
		}
		cell.Buffer, cell.Err = q.hardware.Upload(verdict, cell.Type.DType.String(), cell.Type.Dims)
	}
}

// earlyVerdict returns the verdict of a job that has just ended, if it is not to wait for a read.
func (q *queue) earlyVerdict(j *job, failure error) (verdict []byte, err error) {
	switch {
	case j.verdictCell == nil:
		return nil, nil
	case j.salvaged != nil:
		return j.salvaged.Verdict, nil
	case failure != nil:
		return make([]byte, len(j.Checks)), nil
	case j.MayFailFor(graph.AnyCaller) && !q.compiler.Verifies:
		return nil, nil
	case !q.compiler.Verifies && !q.hasUndone.Load():
		return make([]byte, len(j.Checks)), nil
	}
	verdict, err = downloadVerdict(j.verdictCell)
	for i, failed := range verdict {
		if failed != 0 && !j.MayFail[i] && !q.hasUndone.Load() {
			err = fault.Stale("proof that the checks in %v pass", j.Exact.Ops())
		}
	}
	return verdict, err
}

func downloadVerdict(cell *graph.Cell) ([]byte, error) {
	verdict := make([]byte, cell.Type.Bytes())
	return verdict, download(cell, cell.Type, verdict)
}

// learn notes a job's verdict. It needs the queue's lock.
func (j *job) learn(verdict []byte) {
	if j.verdictCell != nil {
		j.verdictCell.Release()
		j.verdict, j.verdictCell, j.isUnread = verdict, nil, false
	}
}

// judge spreads the faults of the ended jobs that no unread verdict comes before. It needs the lock.
func (q *queue) judge() {
	count := 0
	for ; count < len(q.unjudged) && !q.unjudged[count].isUnread; count++ {
		j := q.unjudged[count]
		q.failures.addFaults(j.Spread(j.verdict))
	}
	q.unjudged = slices.Delete(q.unjudged, 0, count)
}

// readVerdicts reads those of the ended jobs in order, for as long as a condition on the unjudged ones holds.
func (q *queue) readVerdicts(isNeeded func(unjudged []*job) bool) {
	q.lock.Lock()
	defer q.lock.Unlock()
	for len(q.unjudged) > 0 && isNeeded(q.unjudged) {
		j := q.unjudged[0]
		cell := j.verdictCell.Hold()
		q.lock.Unlock()
		verdict, err := downloadVerdict(cell)
		cell.Release()
		q.failures.add(err, nil)
		q.lock.Lock()
		j.learn(verdict)
		q.judge()
	}
}

func always([]*job) bool { return true }

// JudgeChecks finds the faults that some callers have made in the launches that have ended.
func (d *Device) JudgeChecks(matches func(graph.Caller) bool) {
	d.queue.readVerdicts(func(unjudged []*job) bool {
		return slices.ContainsFunc(unjudged, func(j *job) bool { return j.MayFailFor(matches) })
	})
}

// TakeError returns, once, the first failure that a thread is to see, among launches that have ended.
func (d *Device) TakeError(thread int) error {
	d.queue.readVerdicts(always)
	return d.failures.take(thread)
}

// UnseenError returns the failures that no thread has been given.
func (d *Device) UnseenError() error {
	d.queue.readVerdicts(always)
	return d.failures.unseen()
}

// unread returns the jobs whose verdicts a read could take along, with a hold on the cell of each. A collective reads all
// verdicts before it at a time of its own, so those are left out. That makes the choice depend on the sequence of ops alone.
func (q *queue) unread() (jobs []*job, cells []*graph.Cell) {
	q.lock.Lock()
	defer q.lock.Unlock()
	for _, list := range [][]*job{q.unjudged, q.jobs} {
		for _, j := range list {
			if j.Collective != nil {
				jobs = nil
			} else if j.isUnread {
				jobs = append(jobs, j)
			}
		}
	}
	// In the verify mode each verdict is read when its launch ends.
	if len(jobs) > maxCarried || q.compiler.Verifies {
		return nil, nil
	}
	for _, j := range jobs {
		cells = append(cells, j.verdictCell.Hold())
	}
	return jobs, cells
}

// deliver hands some ended jobs their verdicts, which are given one after the other.
func (q *queue) deliver(jobs []*job, verdicts []byte) {
	q.lock.Lock()
	defer q.lock.Unlock()
	for _, j := range jobs {
		j.learn(verdicts[:len(j.Checks)])
		verdicts = verdicts[len(j.Checks):]
	}
	q.judge()
}
