package device

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

const (
	// maxWaiting is how many launches recording may run ahead of those in flight.
	maxWaiting = 6
	// With fewer launches in flight, the device would idle between them.
	leastInFlight = 2
	pollInterval  = 50 * time.Millisecond
)

// Fence is a point in a queue. The nil Fence has already been passed.
type Fence <-chan struct{}

// Wait blocks until the fence is passed. It gives up when interrupted, which it polls, says so.
func (f Fence) Wait(interrupted func() bool) error {
	if f.IsPassed() {
		return nil
	}
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for {
		select {
		case <-f:
			return nil
		case <-poll.C:
			if interrupted() {
				return fault.New(fault.Interrupted, "interrupted")
			}
		}
	}
}

// WaitFor reports whether the fence is passed within a time.
func (f Fence) WaitFor(patience time.Duration) bool {
	if !f.IsPassed() {
		select {
		case <-f:
		case <-time.After(patience):
		}
	}
	return f.IsPassed()
}

func (f Fence) IsPassed() bool {
	if f == nil {
		return true
	}
	select {
	case <-f:
		return true
	default:
		return false
	}
}

// Mark is a fence that knows when it was passed.
type Mark struct {
	Fence
	after *job
	made  time.Time
}

// Time may be called once the mark is passed.
func (m *Mark) Time() time.Time {
	if m.after == nil {
		return m.made
	}
	return m.after.ended
}

// queue runs launches in order. One goroutine issues them, and another sees each to its end.
type queue struct {
	hardware pjrt.Device
	compiler *compile.Compiler
	*budget
	mostInFlight int
	timeline     *Timeline
	// nan is the last argument of every program.
	nan pjrt.Buffer
	// stuck is the failure of a collective that never ended.
	stuck atomic.Pointer[error]

	arrears arrears
	// These describe the batch that is being issued. donatedThrough is the last call for which a buffer has been donated.
	donatedThrough          graph.Position
	hasCollectives, isOwing bool

	lock sync.Mutex
	// jobs holds the launches that have not ended. The first issued of them have been taken up.
	jobs    []*job
	issued  int
	changed sync.Cond
	// unjudged holds the launches that have ended, from the first whose verdict is unread.
	unjudged []*job
	lastEnd  time.Time
	// length is that of jobs. Every op asks for it, and so it can be read without the lock.
	length atomic.Int32
}

func newQueue(hardware pjrt.Device, compiler *compile.Compiler, limit int, timeline *Timeline) (*queue, error) {
	nan, err := hardware.Upload(binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(math.NaN()))), hlo.Float32.String(), nil)
	if err != nil {
		return nil, err
	}
	budget, err := newBudget(hardware, limit)
	if err != nil {
		return nil, err
	}
	q := &queue{hardware: hardware, nan: nan, compiler: compiler, budget: budget, timeline: timeline, mostInFlight: max(compiler.Target.InFlight, leastInFlight)}
	q.changed.L = &q.lock
	running := make(chan *job, q.mostInFlight+maxWaiting)
	start := func(j *job) {
		j.err = q.issue(j)
		q.placeVerdict(j)
		j.settleCells()
	}
	go func() {
		for {
			j := q.next()
			if j.batch != nil {
				if err := fault.Catch(func() { q.admitBatch(j.batch) }); err != nil {
					j.Batch.Span.Fail(j.Batch.First, err)
				}
			}
			if j.RunsOnHost() {
				j.exchanged = make(chan struct{})
				go func() {
					defer close(j.exchanged)
					start(j)
				}()
				running <- j
				continue
			}
			if start(j); q.hasEndedFirst(j) {
				q.finish(j)
			} else {
				running <- j
			}
		}
	}()
	go func() {
		for j := range running {
			q.finish(j)
		}
	}()
	return q, nil
}

// hasEndedFirst reports whether a job that has just been issued is over, as are all before it. That is
// usual for a small program on the CPU, and to wake the other goroutine for it would cost more than it did.
func (q *queue) hasEndedFirst(j *job) bool {
	if j.execution == nil || !j.execution.running.HasEnded() {
		return false
	}
	q.lock.Lock()
	defer q.lock.Unlock()
	return q.jobs[0] == j
}

func (q *queue) finish(j *job) {
	err := q.await(j)
	verdict, verdictErr := q.earlyVerdict(j, err)
	j.Failure = cmp.Or(j.Failure, verdictErr)
	j.noteEnd(err)
	q.readVerdictsWhile(func() bool { return len(q.unjudged) >= maxUnjudged })
	q.retire(j, verdict)
}

func (q *queue) push(jobs []*job) {
	q.lock.Lock()
	defer q.lock.Unlock()
	for _, j := range jobs {
		j.done, q.jobs = make(chan struct{}), append(q.jobs, j)
	}
	q.length.Add(int32(len(jobs)))
	q.changed.Signal()
}

// fence returns the point at which at most the given number of the present jobs remain.
func (q *queue) fence(remaining int) Fence {
	if int(q.length.Load()) <= remaining {
		return nil
	}
	q.lock.Lock()
	defer q.lock.Unlock()
	if len(q.jobs) <= remaining {
		return nil
	}
	return q.jobs[len(q.jobs)-1-remaining].done
}

// markAfter returns the point after the last of the present jobs that matches.
func (q *queue) markAfter(matches func(*job) bool) *Mark {
	q.lock.Lock()
	defer q.lock.Unlock()
	for _, j := range slices.Backward(q.jobs) {
		if matches(j) {
			return &Mark{Fence: j.done, after: j}
		}
	}
	return &Mark{made: time.Now()}
}

// mayIssue reports whether the first job that has not been taken up can be. It needs the lock.
func (q *queue) mayIssue() bool {
	if q.issued == len(q.jobs) {
		return false
	}
	// Launches end in order, so those that overtake an exchange on the host count as in flight until that is over.
	most := q.mostInFlight
	if q.jobs[0].RunsOnHost() {
		most += maxWaiting
	}
	if q.issued >= most {
		return false
	}
	j, inFlight := q.jobs[q.issued], q.jobs[:q.issued]
	return !slices.ContainsFunc(inFlight, j.mustFollow) && (q.issued < leastInFlight || j.fitsBeside(inFlight, q.Limit))
}

func (q *queue) next() *job {
	q.lock.Lock()
	defer q.lock.Unlock()
	for !q.mayIssue() {
		q.changed.Wait()
	}
	q.issued++
	return q.jobs[q.issued-1]
}

func (q *queue) retire(j *job, verdict []byte) {
	q.lock.Lock()
	defer q.lock.Unlock()
	if verdict != nil {
		j.learn(verdict)
	}
	q.unjudged = append(q.unjudged, j)
	q.judge()
	if j.began.Before(q.lastEnd) {
		j.began = q.lastEnd
	}
	q.timeline.add("launch", j.Program, j.began)
	j.ended = time.Now()
	q.lastEnd = j.ended
	q.jobs, q.issued = slices.Delete(q.jobs, 0, 1), q.issued-1
	q.length.Add(-1)
	q.changed.Signal()
	close(j.done)
}
