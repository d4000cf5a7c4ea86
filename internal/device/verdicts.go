package device

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// A launch's verdict stays on the device until someone needs to know, and then travels with that read if it can.
// Launches are judged in order, so each later launch waits in queue.unjudged too, though it has ended.

const (
	maxUnjudged = 1 << 10
	// maxCarried is the most verdicts that a read takes along. Each other count is another program.
	maxCarried = 8
)

// expectVerdict gives a job with checks a cell for its verdict. Someone must read it, unless all are known to pass.
func (j *job) expectVerdict() {
	if count := len(j.MayFail); count > 0 {
		j.verdictCell = (&graph.Cell{Type: hlo.Type{DType: hlo.Uint8, Dims: []int{count}}}).Hold()
		j.isUnread = slices.Contains(j.MayFail, true)
	}
}

// placeVerdict fills the cell of a job that has been issued, so that a parcel may count on it.
func (q *queue) placeVerdict(j *job) {
	switch cell := j.verdictCell; {
	case cell == nil:
	case j.execution != nil:
		cell.Buffer = j.execution.verdict
	default:
		verdict := make([]byte, len(j.MayFail))
		copy(verdict, j.pieceVerdict)
		cell.Buffer, cell.Err = q.hardware.Upload(verdict, cell.Type.DType.String(), cell.Type.Dims)
	}
}

// earlyVerdict returns the verdict of a job that has just ended, if it is not to wait for a read.
func (q *queue) earlyVerdict(j *job, failure error) (verdict []byte, err error) {
	switch {
	case j.verdictCell == nil:
		return nil, nil
	case j.pieceVerdict != nil:
		return j.pieceVerdict, nil
	case failure != nil, j.isOwed, !j.isUnread && !q.compiler.Verifies:
		return make([]byte, len(j.MayFail)), nil
	case !q.compiler.Verifies:
		return nil, nil
	}
	verdict, err = downloadVerdict(j.verdictCell)
	for i, failed := range verdict {
		if failed != 0 && !j.MayFail[i] {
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

// judge finds the failures of the ended jobs that no unread verdict comes before. It needs the lock.
func (q *queue) judge() {
	count := 0
	for ; count < len(q.unjudged) && !q.unjudged[count].isUnread; count++ {
		j := q.unjudged[count]
		if j.Batch.IsDoubtful || q.compiler.Verifies {
			j.Judge(j.verdict)
		}
		if j.isLast {
			j.Batch.MarkJudged()
		}
	}
	q.unjudged = slices.Delete(q.unjudged, 0, count)
}

// readVerdicts reads those of all the jobs that have ended.
func (q *queue) readVerdicts() { q.readVerdictsWhile(func() bool { return true }) }

// readVerdictsWhile reads those of the ended jobs in order, for as long as a condition holds under the lock.
func (q *queue) readVerdictsWhile(isNeeded func() bool) {
	q.lock.Lock()
	defer q.lock.Unlock()
	for len(q.unjudged) > 0 && isNeeded() {
		j := q.unjudged[0]
		cell := j.verdictCell.Hold()
		q.lock.Unlock()
		verdict, err := downloadVerdict(cell)
		cell.Release()
		if err != nil {
			j.Batch.Span.Fail(j.FirstDoubt(), err)
		}
		q.lock.Lock()
		j.learn(verdict)
		q.judge()
	}
}

// Judge finds the failures of all the launches that have ended. It must be called without the recording lock.
func (d *Device) Judge() { d.queue.readVerdicts() }

// Verdicts is some of them on their way to the host in one read.
type Verdicts struct {
	queue  *queue
	parcel *graph.Cell
	jobs   []*job
}

// GatherVerdicts launches the joining of the unread verdicts. It returns nil if that would spare no read, or if all
// are from the forward pass: the wait for those can end while the backward pass keeps the device busy.
func (d *Device) GatherVerdicts() *Verdicts {
	jobs, cells := d.queue.unread(func(jobs []*job) bool { return len(jobs) > 1 && jobs[len(jobs)-1].Batch.InBackward })
	if jobs == nil {
		return nil
	}
	return &Verdicts{d.queue, d.Parcel(nil, cells), jobs}
}

// Receive needs the device to have been idle since GatherVerdicts. If it fails, Judge reads each verdict by itself.
func (v *Verdicts) Receive() {
	if data, err := downloadVerdict(v.parcel); err == nil {
		v.queue.deliver(v.jobs, data)
	}
}

func (v *Verdicts) End() { v.parcel.Release() }

// unread returns the jobs whose verdicts a read could take along, with a hold on the cell of each. A collective reads all
// verdicts before it at a time of its own, so those are left out. That makes the choice depend on the sequence of ops alone.
func (q *queue) unread(areWanted func([]*job) bool) (jobs []*job, cells []*graph.Cell) {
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
	if !areWanted(jobs) || q.compiler.Verifies {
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
		j.learn(verdicts[:len(j.MayFail)])
		verdicts = verdicts[len(j.MayFail):]
	}
	q.judge()
}
