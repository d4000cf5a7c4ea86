package device

import (
	"cmp"
	"slices"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// state says where a job is in its life. One goroutine at a time has the job, and only that one looks at its state.
//
//	queued -> running | ran | owed -> unread -> ended
type state uint8

const (
	// queued lasts until the job is issued. Its batch is admitted before that.
	queued state = iota
	// running says that the plugin has accepted the whole launch.
	running
	// ran says that the queue has seen the job to its end by itself: in pieces, on the host, or not at all if it was void.
	ran
	// owed says that the plugin has refused it, and that it has been put in arrears.
	owed
	// unread says that it has ended, and that its flags are still on the device. From here on it needs the queue's lock.
	unread
	ended
)

// job is a launch on its way through a queue.
type job struct {
	*outcome.Launch
	state state
	done  chan struct{}
	// batch is set in the first job of each batch, and lists all of them.
	batch  []*job
	isLast bool
	// parts holds those that a merged job stands for.
	parts []*job
	// entry is nil for a job that the host does. It is for the program in compiled.
	entry    *cache.Entry
	compiled *program.Program
	// refusal is a reason not to launch that was known before the job was queued.
	refusal error
	// isInDoubt says that the program was not yet known to compile and fit when the job was queued.
	isInDoubt bool

	// The admission of its batch sets either the executable, or why that cannot run. pieces may then say how the launch can.
	executable *pjrt.Executable
	wholeErr   error
	pieces     []int

	// err is what its outputs carry, if it could not be issued.
	err       error
	execution *execution
	// meeting is set once a collective has met the other ranks. One that runs on the host does so beside the
	// launches that follow, and closes exchanged in the end.
	meeting    *kernel.Meeting
	meetingErr error
	exchanged  chan struct{}
	// flags has a byte for each check once they are known, unless flagsErr kept them from being read.
	flags    []byte
	flagsErr error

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
			return slices.ContainsFunc(each.Inputs, func(c *tape.Cell) bool { return c == earlier.Inputs[0] || slices.Contains(earlier.Outputs, c) })
		}
		return j.Collective != nil || slices.ContainsFunc(j.members(), func(each *job) bool { return usesMemory(each) || slices.ContainsFunc(each.batch, usesMemory) })
	}
	// Other ranks must not be sent what a failed check has made up.
	return j.Collective != nil && earlier.Batch.IsDoubtful
}

// fitsBeside reports whether there is surely memory for the job while some earlier ones are in flight. A plugin
// allocates when a launch is issued and frees when it ends, so nothing may have been freed since the first of them.
func (j *job) fitsBeside(earlier []*job, limit int) bool {
	needed := earlier[0].Bytes + j.Allocated - earlier[0].Allocated
	add := func(each *job) (isUnknown bool) {
		if each.entry == nil || each.isInDoubt {
			return !each.RunsOnHost()
		}
		needed += each.entry.Temporaries()
		return false
	}
	return !slices.ContainsFunc(earlier, add) && !add(j) && needed <= limit
}

// admitBatch finds the first call of a batch that cannot run, before any of its launches is donated a buffer.
func (q *Queue) admitBatch(jobs []*job) {
	b := jobs[0].Batch
	unpaid := q.repay()
	q.donatedThrough, q.isOwing, q.hasCollectives = 0, false, slices.ContainsFunc(jobs, func(j *job) bool { return j.Collective != nil })
	b.Span.Issue(b.Last)
	for _, j := range jobs {
		if j.IsUpkeep() {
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
	for failedAt := tape.Position(0); failedAt != b.Span.FailedAt(); {
		failedAt = b.Span.FailedAt()
		for _, j := range jobs {
			switch {
			case j.IsUpkeep() || slices.Min(j.Calls) >= b.Span.FailedAt():
			case j.Collective != nil:
				if j.wholeErr != nil && !j.MayRunApart() {
					b.Span.Fail(j.FirstCollective(), j.wholeErr)
				}
			case j.wholeErr != nil || failedAt <= b.Last:
				j.pieces = rehearse(j.Launch, q.admitPiece, j.wholeErr)
			}
		}
	}
}

// stopped returns the reason why nothing more can run, if there is one.
func (q *Queue) stopped() error {
	if stuck := q.stuck.Load(); stuck != nil {
		return *stuck
	}
	if q.compiler.IsStopping() {
		return compile.ErrStopping
	}
	return nil
}

// issue returns an error only if the job's outputs are to carry it.
func (q *Queue) issue(j *job) (err error) {
	defer fault.Recover(&err)
	j.state, j.began = ran, time.Now()
	if j.Download != nil {
		return q.runDownload(j)
	}
	if j.IsUpkeep() && q.arrears.exist.Load() || j.Collective == nil && q.isOwing {
		q.arrears.owe(j)
		return nil
	}
	if j.Recomputes {
		if err := q.recompute(j); err != nil {
			q.putOff(j, err)
		}
		return nil
	}
	if j.IsUpkeep() {
		return q.runRepadding(j)
	}
	if j.batch == nil {
		j.CheckInputs()
	}
	if j.Collective != nil {
		return q.issueCollective(j)
	}
	// A call of this batch that is void may need the old value of anything that the others would be donated.
	hasVoidCalls := j.Batch.Span.FailedAt() <= j.Batch.Last
	if !hasVoidCalls && q.cannotBeUndone(j.Batch, slices.Min(j.Calls)) {
		if err := q.runAll(j); err != nil {
			j.Batch.Span.FailLate(errInArrears(err))
			q.isOwing = true
			q.arrears.owe(j)
		}
	} else if hasVoidCalls || j.wholeErr != nil || q.launch(j) != nil {
		j.flags = runInPieces(j.Launch, q.runner(nil), j.pieces)
	}
	if !j.isLast && j.state == running && len(j.Program.Donations) > 0 {
		q.donatedThrough = max(q.donatedThrough, slices.Max(j.Calls))
	}
	return nil
}

func (q *Queue) launch(j *job) (err error) {
	if j.isInDoubt {
		q.count(j.Launch, j.entry)
	}
	if j.execution, err = q.execute(j.Launch, j.executable); err == nil {
		j.state = running
	}
	return err
}

// settleCells ends a launch's holds. If it was not issued, its outputs carry the reason to every use.
func settleCells(l *outcome.Launch, err error) {
	for _, output := range l.Outputs {
		if err != nil {
			output.Err = err
		}
		output.Release()
	}
	for _, input := range l.Inputs {
		input.Release()
	}
}

// await sees a job to its end.
func (q *Queue) await(j *job) (err error) {
	defer fault.Recover(&err)
	if j.RunsOnHost() {
		<-j.exchanged
	}
	if err = j.err; j.state == running {
		var isAbandoned bool
		if isAbandoned, err = q.awaitExecution(j.execution, j.meeting); isAbandoned {
			// The plugin may still be running the executable.
			return err
		}
	}
	if j.entry != nil && j.state != owed {
		j.entry.Release()
	}
	for _, part := range j.parts {
		part.entry.Release()
	}
	return err
}

// noteEnd gives the failure of a job that has been issued to its thread, and ends the batch after its last job.
func (j *job) noteEnd(err error) {
	switch b := j.Batch; {
	case j.Download != nil && err != nil:
		b.Span.FailLate(err)
	case j.IsUpkeep():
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
