package device

import (
	"slices"
	"time"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
)

// Jobs may be held back, to be merged with those that follow. The merged job then takes their place. If anything keeps it
// from running whole, it gives that place back, so its calls fail exactly as they would have without it.

// Python may stop to wait for another rank, which in turn waits for a collective that is held here. So one is held for at most
// this long once the device has nothing else to do. A full collection of Python's garbage can take a quarter of that.
const longestHold = time.Second

// Release lets the jobs that have been issued run, up to that of a launch, or all if that is nil.
func (q *Queue) Release(firstHeld *outcome.Launch) {
	q.lock.Lock()
	defer q.lock.Unlock()
	count := q.placeInHeld(firstHeld)
	if count < 0 {
		count = len(q.held)
	}
	q.release(count)
	q.watchHold()
}

func (q *Queue) placeInHeld(l *outcome.Launch) int {
	return slices.IndexFunc(q.held, func(j *job) bool { return j.Launch == l })
}

// release needs the lock.
func (q *Queue) release(count int) {
	if count > 0 {
		q.jobs, q.held = append(q.jobs, q.held[:count]...), slices.Delete(q.held, 0, count)
		q.length.Add(int32(count))
		q.changed.Signal()
	}
}

// watchHold needs the lock.
func (q *Queue) watchHold() {
	if len(q.jobs) > 0 || !slices.ContainsFunc(q.held, func(j *job) bool { return j.Collective != nil }) || q.watched == q.held[0] {
		return
	}
	first := q.held[0]
	q.watched = first
	time.AfterFunc(longestHold, func() {
		q.lock.Lock()
		defer q.lock.Unlock()
		if len(q.held) > 0 && q.held[0] == first {
			q.givenUp = first.Launch
			q.release(len(q.held))
		}
	})
}

// HasGivenUp reports whether a launch was the first of some that were held for too long.
func (q *Queue) HasGivenUp(l *outcome.Launch) bool {
	q.lock.Lock()
	defer q.lock.Unlock()
	return q.givenUp == l
}

func (q *Queue) Merge(l *outcome.Launch) (s Submitted, isMerged bool) {
	q.lock.Lock()
	defer q.lock.Unlock()
	first, count := q.placeInHeld(l.Parts[0]), len(l.Parts)
	if first < 0 || first+count > len(q.held) ||
		!slices.EqualFunc(q.held[first:][:count], l.Parts, func(j *job, part *outcome.Launch) bool { return j.Launch == part }) {
		return s, false
	}
	j := &job{Launch: l, parts: slices.Clone(q.held[first:][:count])}
	s.Compiles, j.done = j.compile(q.compiler), j.parts[count-1].done
	if j.isInDoubt = !q.surelyAdmits(l, j.entry); !j.isInDoubt {
		q.count(l, j.entry)
	}
	j.isInDoubt = j.isInDoubt || slices.ContainsFunc(j.parts, func(part *job) bool { return part.isInDoubt })
	s.Entry, q.held = j.entry, slices.Replace(q.held, first, first+count, j)
	return s, true
}

// issueMerged reports whether the plugin has accepted a merged job. If not, nothing has changed but what is known of failures.
func (q *Queue) issueMerged(j *job) bool {
	j.began = time.Now()
	if j.Collective != nil {
		q.ReadFlags()
	}
	mayRun, last := j.refusal == nil, j.parts[len(j.parts)-1]
	for _, part := range j.parts {
		if part.batch != nil {
			q.admitBatch(part.batch)
		} else {
			part.CheckInputs()
		}
		mayRun = mayRun && part.wholeErr == nil && part.refusal == nil
	}
	var err error
	if !mayRun || j.Batch.Span.FailedAt() <= last.Batch.Last || q.arrears.exist.Load() || q.stopped() != nil {
		return false
	} else if j.executable, err = q.admit(j.Launch, j.entry); err != nil || j.Collective != nil && !q.meetAsMerged(j) {
		return false
	}
	if err := q.launch(j); err != nil {
		if j.Collective != nil {
			// The other ranks are in the merged program, and cannot be met in its parts.
			j.Batch.Span.Fail(j.firstExchange().FirstCollective(), err)
		}
		return false
	}
	for i, part := range j.parts {
		part.state, part.execution = running, &j.execution.parts[i]
		if part.MarkTaken(); part.Batch == last.Batch && !last.isLast && len(part.Program.Donations) > 0 {
			q.donatedThrough = max(q.donatedThrough, slices.Max(part.Calls))
		}
		settleCells(part.Launch, nil)
	}
	return true
}

// meetAsMerged reports whether every rank has the same merged program. Otherwise the first collective has had its meeting.
func (q *Queue) meetAsMerged(j *job) bool {
	first := j.firstExchange()
	meeting, err := meet(j.Launch, kernel.Offer{Key: first.Offer().Key, Joined: j.Program.Key()})
	if err == nil && meeting.Joins {
		j.meeting = meeting
		return true
	}
	first.meeting, first.meetingErr = meeting, err
	return false
}

func (j *job) firstExchange() *job {
	return j.parts[slices.IndexFunc(j.parts, func(part *job) bool { return part.Collective != nil })]
}

// unmerge gives the place of a job that has just been taken up to its parts.
func (q *Queue) unmerge(j *job) {
	j.entry.Release()
	q.lock.Lock()
	defer q.lock.Unlock()
	q.issued--
	q.jobs = slices.Replace(q.jobs, q.issued, q.issued+1, j.parts...)
	q.length.Add(int32(len(j.parts) - 1))
}

// members returns the jobs whose calls a job runs.
func (j *job) members() []*job {
	if j.parts != nil {
		return j.parts
	}
	return []*job{j}
}
