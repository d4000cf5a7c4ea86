package device

import (
	"encoding/binary"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

const (
	// Recording may run this many launches ahead of those in flight. It bounds pending work, and is not tuned.
	maxWaiting = 6
	// With fewer launches in flight, the device would idle between them.
	leastInFlight = 2
	// Any device may have more in flight while they take this little memory together. On the CPU backend, that
	// takes a sixth off a replay of the narrow encoder in the benchmarks.
	mostLightInFlight, lightBytes = 32, 1 << 20
)

// Queue is a real device. It runs launches in order: one goroutine issues them, and another sees each to its end.
type Queue struct {
	Hardware pjrt.Device
	*budget
	compiler     *compile.Compiler
	mostInFlight int
	// onEnd is told of each launch of a program, and when it began.
	onEnd func(*program.Program, time.Time)
	// nan is the last argument of every program.
	nan     pjrt.Buffer
	numbers numbers
	// stuck is the failure of a collective that never ended.
	stuck atomic.Pointer[error]

	// submitted holds the jobs whose batches have not been issued. It needs the recording lock.
	submitted []*job
	arrears   arrears
	// These describe the batch that is being issued. donatedThrough is the last call for which a buffer has been donated.
	donatedThrough          tape.Position
	hasCollectives, isOwing bool

	lock sync.Mutex
	// held holds the launches that have been issued and not released. watched and givenUp are the first of some that once were.
	held    []*job
	watched *job
	givenUp *outcome.Launch
	// jobs holds the others that have not ended. The first issued of them have been taken up.
	jobs    []*job
	issued  int
	changed sync.Cond
	// unchecked holds the launches that have ended, from the first whose flags are unread.
	unchecked []*job
	lastEnd   time.Time
	// length is that of jobs. Every op asks for it, and so it can be read without the lock.
	length atomic.Int32
}

// NewQueue starts the queue of a device, with the user's limit on its memory.
func NewQueue(hardware pjrt.Device, compiler *compile.Compiler, limit int, onEnd func(*program.Program, time.Time)) (*Queue, error) {
	nan, err := hardware.Upload(binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(math.NaN()))), hlo.Float32.String(), nil)
	if err != nil {
		return nil, err
	}
	budget, err := newBudget(hardware, limit)
	if err != nil {
		return nil, err
	}
	q := &Queue{Hardware: hardware, nan: nan, compiler: compiler, budget: budget, onEnd: onEnd, mostInFlight: max(compiler.Target.InFlight, leastInFlight)}
	q.changed.L, q.numbers.cells = &q.lock, memo.New(maxNumbers, func(_ string, c *tape.Cell) { c.Release() })
	inFlight := make(chan *job, max(q.mostInFlight+maxWaiting, mostLightInFlight))
	go func() {
		for {
			switch j := q.next(); {
			case j.parts != nil && !q.issueMerged(j):
				q.unmerge(j)
			case q.start(j):
				q.finish(j)
			default:
				inFlight <- j
			}
		}
	}()
	go func() {
		for j := range inFlight {
			q.finish(j)
		}
	}()
	return q, nil
}

func (q *Queue) Submit(l *outcome.Launch) (s Submitted) {
	j := &job{Launch: l, state: queued}
	if l.Program != nil && !l.RunsOnHost() {
		s.Compiles = j.compile(q.compiler)
	}
	s.Entry, q.submitted = j.entry, append(q.submitted, j)
	return s
}

// Issue takes the launches of a batch, to run once they are released, and reports whether there are any, and so whether it will End the batch.
// It needs the recording lock.
func (q *Queue) Issue(b *outcome.Batch) bool {
	var jobs []*job
	q.submitted = slices.DeleteFunc(q.submitted, func(j *job) bool {
		if j.Batch == b {
			jobs = append(jobs, j)
		}
		return j.Batch == b
	})
	if jobs == nil {
		return false
	}
	for _, j := range jobs {
		if j.done = make(chan struct{}); j.entry == nil {
			continue
		}
		if j.compiled != j.Program {
			j.entry.Release()
			j.compile(q.compiler)
		}
		if j.isInDoubt = !q.surelyAdmits(j.Launch, j.entry); !j.isInDoubt {
			q.count(j.Launch, j.entry)
		}
	}
	jobs[0].batch, jobs[len(jobs)-1].isLast = jobs, true
	q.lock.Lock()
	defer q.lock.Unlock()
	q.held = append(q.held, jobs...)
	return true
}

// start admits a job's batch if that has not been done, and issues the job. It reports whether the job is already over.
func (q *Queue) start(j *job) (isOver bool) {
	if j.parts != nil {
		return q.hasEndedFirst(j)
	}
	if j.batch != nil {
		if err := fault.Catch(func() { q.admitBatch(j.batch) }); err != nil {
			j.Batch.Span.Fail(j.Batch.First, err)
		}
	}
	issue := func() {
		j.err = q.issue(j)
		settleCells(j.Launch, j.err)
	}
	if !j.RunsOnHost() {
		issue()
		return q.hasEndedFirst(j)
	}
	j.exchanged = make(chan struct{})
	go func() {
		defer close(j.exchanged)
		issue()
	}()
	return false
}

// hasEndedFirst reports whether a job that has just been issued is over, as are all before it. That is
// usual for a small program on the CPU, and to wake the other goroutine for it would cost more than it did.
func (q *Queue) hasEndedFirst(j *job) bool {
	if j.state != running || !j.execution.running.HasEnded() {
		return false
	}
	q.lock.Lock()
	defer q.lock.Unlock()
	return q.jobs[0] == j
}

func (q *Queue) finish(j *job) {
	err := q.await(j)
	for _, member := range j.members() {
		q.collectFlags(member, err)
		member.noteEnd(err)
	}
	q.readFlagsWhile(func() bool { return len(q.unchecked) >= maxUnchecked })
	q.retire(j)
}

// mayIssue reports whether the first job that has not been taken up can be. It needs the lock.
func (q *Queue) mayIssue() bool {
	if q.issued == len(q.jobs) {
		return false
	}
	// Launches end in order, so those that overtake an exchange on the host count as in flight until that is over.
	most := q.mostInFlight
	if q.jobs[0].RunsOnHost() {
		most += maxWaiting
	}
	j, inFlight, limit := q.jobs[q.issued], q.jobs[:q.issued], q.Limit()
	if q.issued >= most {
		most, limit = mostLightInFlight, min(limit, inFlight[0].Bytes+lightBytes)
	}
	return q.issued < most && !slices.ContainsFunc(inFlight, j.mustFollow) &&
		(q.issued == 0 || q.issued < leastInFlight && !j.IsTight || j.fitsBeside(inFlight, limit))
}

func (q *Queue) next() *job {
	q.lock.Lock()
	defer q.lock.Unlock()
	for !q.mayIssue() {
		q.changed.Wait()
	}
	q.issued++
	return q.jobs[q.issued-1]
}

func (q *Queue) retire(j *job) {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.unchecked = append(q.unchecked, j.members()...)
	q.applyFlags()
	if j.began.Before(q.lastEnd) {
		j.began = q.lastEnd
	}
	if j.Program != nil {
		q.onEnd(j.Program, j.began)
	}
	members := j.members()
	q.lastEnd = time.Now()
	members[len(members)-1].ended = q.lastEnd
	q.jobs, q.issued = slices.Delete(q.jobs, 0, 1), q.issued-1
	q.length.Add(-1)
	q.changed.Signal()
	q.watchHold()
	close(j.done)
}
