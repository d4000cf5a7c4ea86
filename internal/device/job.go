package device

import (
	"cmp"
	"slices"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/pjrt"
)

// job is a launch on its way through a queue.
type job struct {
	*graph.Launch
	// batch is set in the first job of each batch, and lists all of them.
	batch  []*job
	isLast bool
	// entry is nil for a job that the host does. It is for the program in compiled.
	entry    *cache.Entry
	compiled *graph.Program
	done     chan struct{}
	// refusal is a reason not to launch that was known before the job was queued.
	refusal error
	// isInDoubt says that the program was not yet known to compile and fit when the job was queued.
	isInDoubt bool
	// allocated is the device's Memory.Allocated when the launch was cut.
	allocated int
	// The admission of its batch sets either the executable, or why that cannot run. pieces may then say how the launch can.
	executable *pjrt.Executable
	wholeErr   error
	pieces     []int
	// Issuing sets one of these three, unless the host has done the job. pieceVerdict is that of a launch that ran in pieces.
	err          error
	execution    *execution
	pieceVerdict []byte
	// isOwed says that the job has been put in arrears instead.
	isOwed bool
	// meeting is set once a collective has met the other ranks. One that runs on the host does so beside the
	// launches that follow, and closes exchanged in the end. Until then, nothing else may look at its outcome.
	meeting   *graph.Meeting
	exchanged chan struct{}
	// verdictCell holds the verdict of a launch with checks, until that is known. isUnread says that someone must
	// read it. Once the job has ended, these three need the queue's lock.
	verdictCell *graph.Cell
	isUnread    bool
	verdict     []byte

	began, ended time.Time
}

// compile finds the entry for the job's program, and reports whether that is only now being built.
func (j *job) compile(compiler *compile.Compiler) (isNew bool) {
	j.entry, isNew, j.refusal = compiler.Get(j.Program)
	j.compiled = j.Program
	return isNew
}

// mustFollow reports whether the job may be issued only once an earlier one has ended.
func (j *job) mustFollow(earlier *job) bool {
	switch {
	case j.entry == nil:
		// The plugin does not order a job on the host after the launches that use its memory.
		return true
	case earlier.Collective != nil && (earlier.Batch.IsOneCall && earlier.RunsOnHost() || j.Batch.IsOneCall && j.Collective == nil):
		// A step cannot be undone once it has been donated the weights, so the other ranks must have come by then.
		return true
	case earlier.RunsOnHost():
		usesMemory := func(each *job) bool {
			return slices.ContainsFunc(each.Inputs, func(c *graph.Cell) bool { return c == earlier.Inputs[0] || c == earlier.Outputs[0] })
		}
		return j.Collective != nil || usesMemory(j) || slices.ContainsFunc(j.batch, usesMemory)
	}
	// Other ranks must not be sent what a failed check has made up.
	return j.Collective != nil && earlier.Batch.IsDoubtful
}

// fitsBeside reports whether there is surely memory for the job while some earlier ones are in flight. A plugin
// allocates when a launch is issued and frees when it ends, so nothing may have been freed since the first of them.
func (j *job) fitsBeside(earlier []*job, limit int) bool {
	needed := earlier[0].Bytes + j.allocated - earlier[0].allocated
	for _, each := range append(slices.Clip(earlier), j) {
		if each.RunsOnHost() {
			continue
		}
		if each.entry == nil || each.isInDoubt {
			return false
		}
		needed += each.entry.Temporaries()
	}
	return needed <= limit
}

// admitBatch finds the first call of a batch that cannot run, before any of its launches is donated a buffer.
func (q *queue) admitBatch(jobs []*job) {
	b := jobs[0].Batch
	unpaid := q.repay()
	q.donatedThrough, q.isOwing, q.hasCollectives = 0, false, slices.ContainsFunc(jobs, func(j *job) bool { return j.Collective != nil })
	if b.Span == nil {
		jobs[0].refusal = cmp.Or(jobs[0].refusal, unpaid)
		return
	}
	b.Span.Issue(b.Last)
	for _, j := range jobs {
		if j.IsAside() {
			continue
		}
		j.CheckInputs()
		if err := cmp.Or(j.refusal, q.stopped(), unpaid); err != nil {
			b.Span.Fail(slices.Min(j.Calls), err)
		}
		if j.entry != nil && slices.Min(j.Calls) < b.Span.FailedAt() {
			j.executable, j.wholeErr = q.admit(j.Launch, j.entry)
		}
	}
	// A failure changes the pieces of the calls before it, and those may fail in turn.
	for failedAt := graph.Position(0); failedAt != b.Span.FailedAt(); {
		failedAt = b.Span.FailedAt()
		for _, j := range jobs {
			switch {
			case j.IsAside() || slices.Min(j.Calls) >= b.Span.FailedAt():
			case j.Collective != nil:
				if j.wholeErr != nil && j.Offer().Joined == nil {
					b.Span.Fail(j.FirstCollective(), j.wholeErr)
				}
			case j.wholeErr != nil || failedAt <= b.Last:
				j.pieces = j.Rehearse(q.admitPiece, j.wholeErr)
			}
		}
	}
}

// stopped returns the reason why nothing more can run, if there is one.
func (q *queue) stopped() error {
	if stuck := q.stuck.Load(); stuck != nil {
		return *stuck
	}
	if q.compiler.IsStopping() {
		return compile.ErrStopping
	}
	return nil
}

// issue returns an error only if the job's outputs are to carry it.
func (q *queue) issue(j *job) (err error) {
	defer fault.Recover(&err)
	j.began = time.Now()
	if j.IsAside() && j.Batch.Span != nil && q.arrears.exist.Load() || j.Collective == nil && q.isOwing {
		q.arrears.owe(j)
		return nil
	}
	if j.IsAside() {
		return q.runAside(j)
	}
	if j.batch == nil {
		j.CheckInputs()
	}
	if j.Collective != nil {
		return q.issueCollective(j)
	}
	// A call of this batch that is void may need the old value of anything that the others would be donated.
	hasVoidCalls := j.Batch.Span.FailedAt() <= j.Batch.Last
	if !hasVoidCalls && q.cannotBeUndone(j) {
		if err := q.runAll(j); err != nil {
			j.Batch.Span.FailLate(errInArrears(err))
			q.isOwing = true
			q.arrears.owe(j)
		}
	} else if hasVoidCalls || j.wholeErr != nil || q.launch(j) != nil {
		j.pieceVerdict = j.RunInPieces(&pieceRunner{queue: q}, j.pieces)
	}
	if !j.isLast && j.execution != nil && j.Program.Donates() {
		q.donatedThrough = max(q.donatedThrough, slices.Max(j.Calls))
	}
	return nil
}

func (q *queue) launch(j *job) (err error) {
	if j.isInDoubt {
		q.count(j.Launch, j.entry)
	}
	j.execution, err = q.execute(j.Launch, j.executable)
	return err
}

// runAside runs a parcel or a change of padding. The latter is a value's only copy, so the host makes it if nothing else can.
func (q *queue) runAside(j *job) (err error) {
	for _, input := range j.Inputs {
		err = cmp.Or(err, input.Err)
	}
	if err = cmp.Or(err, j.refusal, q.stopped()); err != nil {
		return err
	}
	if j.entry != nil {
		if j.executable, err = q.admit(j.Launch, j.entry); err == nil {
			err = q.launch(j)
		}
		if err == nil || j.Batch.Span == nil {
			return err
		}
	}
	return repad(q.hardware, j.Inputs[0], j.Outputs[0], j.Uploaded)
}

// settleCells ends the job's holds. If it was not issued, its outputs carry the reason to every use.
func (j *job) settleCells() {
	for _, output := range j.Outputs {
		if j.err != nil {
			output.Err = j.err
		}
		output.Release()
	}
	for _, input := range j.Inputs {
		input.Release()
	}
}

// await sees a job to its end.
func (q *queue) await(j *job) (err error) {
	defer fault.Recover(&err)
	if j.RunsOnHost() {
		<-j.exchanged
	}
	if err = j.err; j.execution != nil {
		var isAbandoned bool
		if isAbandoned, err = q.awaitExecution(j.execution, j.meeting); isAbandoned {
			// The plugin may still be running the executable.
			return err
		}
	}
	if j.entry != nil && !j.isOwed {
		j.entry.Release()
	}
	return err
}

// noteEnd gives the failure of a job that has been issued to its thread, and ends the batch after its last job.
func (j *job) noteEnd(err error) {
	switch b := j.Batch; {
	case j.IsAside():
		// Whatever uses its output finds the error there.
	case err != nil && j.RunsOnHost() && b.IsOneCall:
		// Nothing has overtaken it: see mustFollow.
		b.Span.Fail(j.FirstCollective(), err)
	case err != nil:
		b.HasFailed = true
		b.Span.FailLate(err)
	case j.Failure != nil:
		b.Span.FailLate(j.Failure)
	}
	if j.isLast {
		j.Batch.End()
	}
}
