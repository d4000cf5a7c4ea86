package graph

import (
	"errors"
	"slices"
)

// An optimizer's step happens whole or not at all, though it is many calls and may be many programs. So its calls share
// one position, and its launches are held back as one batch until it ends. They donate as usual, since the device
// makes sure of a whole batch before it issues any of it.

var errStepFailed = errors.New("the optimizer's step did not end")

// steps is a journal's knowledge of them.
type steps struct {
	// step is the position of the one that is open, or zero.
	step Position
	// begun holds those that are not known to stand, and standing is the last call that is.
	begun    []begunStep
	standing Position
}

type begunStep struct {
	id int
	at Position
}

// BeginStep makes the present thread's calls one, until EndStep or AbandonStep. id comes back in a Raised.
func (r *Recorder) BeginStep(id int) {
	j := r.own()
	j.calls += 2
	j.step, j.begun = j.calls, append(j.begun, begunStep{id, j.calls})
}

// StepHasWork reports whether the present thread's open step has recorded or written anything.
func (r *Recorder) StepHasWork() bool { return r.own().step != 0 && r.journal.calls > r.journal.step }

// StepHasWrites reports whether the open step has changed a storage that is older than it.
func (r *Recorder) StepHasWrites() bool {
	j := r.own()
	isInStep := func(w write) bool { return w.at == j.step }
	return slices.ContainsFunc(j.uncut, isInStep) || j.open != nil && slices.ContainsFunc(j.open.writes, isInStep) ||
		slices.ContainsFunc(j.retained, func(kept retention) bool { return isInStep(kept.write) })
}

// EndStep issues the open step, if there is one. What it has left pending is cut first, unless nothing else of it has been.
func (r *Recorder) EndStep() {
	j := r.own()
	if j.step == 0 {
		return
	}
	if j.open != nil || len(j.retained) > 0 {
		r.Flush()
	}
	for _, kept := range j.forget(func(kept *retention) bool { return kept.doubt == nil }) {
		if j.open == nil {
			j.open = &Batch{Span: j.span, First: Never}
		}
		j.open.add(kept.write)
	}
	j.step = 0
	j.calls++
	j.letGo()
	r.issue(j)
}

// AbandonStep makes the open step fail, and reports whether there is anything of it to undo.
func (r *Recorder) AbandonStep() bool {
	hasWork := r.StepHasWork()
	if hasWork {
		r.journal.span.Fail(r.journal.step, errStepFailed)
		r.Flush()
	}
	r.EndStep()
	return hasWork
}

// IsAbandonment reports whether an error says no more than that AbandonStep was called.
func IsAbandonment(err error) bool { return errors.Is(err, errStepFailed) }

// OldestStep returns the id of the present thread's first step that may yet be undone, or zero.
func (r *Recorder) OldestStep() int {
	j := r.own()
	j.trim()
	j.begun = slices.DeleteFunc(j.begun, func(s begunStep) bool {
		// Some of a step's batches may stand while others do not yet, so it takes a later call, or nothing left to run.
		return s.at < j.standing || len(j.batches)+len(r.nodes) == 0 && s.at < j.span.FailedAt()
	})
	return j.firstStepFrom(0)
}

func (s *steps) firstStepFrom(at Position) int {
	if i := slices.IndexFunc(s.begun, func(each begunStep) bool { return each.at >= at }); i >= 0 {
		return s.begun[i].id
	}
	return 0
}

// holdBack marks the cells of a launch that waits for the end of its step. Nothing else may use them before it is issued.
func (j *journal) holdBack(launch *Launch) { launch.markCells(j) }

func (j *journal) letGo() {
	if j.open != nil {
		for _, launch := range j.open.Launches {
			launch.markCells(nil)
		}
	}
}

func (l *Launch) markCells(j *journal) {
	for _, cell := range l.Inputs {
		cell.heldBackBy = j
	}
	for _, cell := range l.Outputs {
		cell.heldBackBy = j
	}
}

// issueHeldBack issues the step that a cell waits for, if it does.
func (r *Recorder) issueHeldBack(c *Cell) {
	if c.heldBackBy != nil {
		r.issueEarly(c.heldBackBy)
	}
}

// IssueSteps issues what has been cut of every open step.
func (r *Recorder) IssueSteps() {
	for _, j := range r.journals {
		r.issueEarly(j)
	}
}

// issueEarly issues what has been cut of an open step, since something must wait for it. The step may still fail, so the
// values that it has overwritten are retained, and not donated after all.
func (r *Recorder) issueEarly(j *journal) {
	b := j.open
	if b == nil {
		return
	}
	isKept := map[*Cell]bool{}
	b.writes = slices.DeleteFunc(b.writes, func(w write) bool {
		if w.at != j.step {
			return false
		}
		if w.cell != nil {
			r.Memory.retainIn(w.old, w.cell)
			isKept[w.cell] = true
			w.cell.Release()
			w.cell = nil
		}
		j.retain(retention{w, w.old, nil})
		return true
	})
	keptBytes := 0
	for _, launch := range b.Launches {
		keptBytes += launch.withhold(isKept)
		launch.Bytes += keptBytes
	}
	r.Memory.notePeak()
	j.letGo()
	r.issue(j)
}

// withhold takes back the donations of some cells, and returns their size.
func (l *Launch) withhold(cells map[*Cell]bool) (bytes int) {
	if l.Program == nil {
		return 0
	}
	p := *l.Program
	p.donations = slices.DeleteFunc(slices.Clone(p.donations), func(d donation) bool {
		if cells[l.Inputs[d.input]] {
			bytes += p.Inputs[d.input].Bytes()
		}
		return cells[l.Inputs[d.input]]
	})
	if len(p.donations) < len(l.Program.donations) {
		l.Program = &p
	}
	return bytes
}
