package device

import (
	"slices"
	"time"

	"torchtpu-go/internal/fault"
)

// A wait looks this often for Ctrl-C.
const pollInterval = 50 * time.Millisecond

// Signal is a point in a queue. The nil Signal has already been passed.
type Signal <-chan struct{}

// Wait blocks until the signal is passed. It polls interrupted, unless that is nil, and gives up when that says so.
func (s Signal) Wait(interrupted func() bool) error {
	if s.IsPassed() {
		return nil
	}
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for {
		select {
		case <-s:
			return nil
		case <-poll.C:
			if interrupted != nil && interrupted() {
				return fault.New(fault.Interrupted, "interrupted")
			}
		}
	}
}

// WaitFor reports whether the signal is passed within a time.
func (s Signal) WaitFor(patience time.Duration) bool {
	if !s.IsPassed() {
		select {
		case <-s:
		case <-time.After(patience):
		}
	}
	return s.IsPassed()
}

func (s Signal) IsPassed() bool {
	if s == nil {
		return true
	}
	select {
	case <-s:
		return true
	default:
		return false
	}
}

// Mark is a signal that knows when it was passed.
type Mark struct {
	Signal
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

// Idle returns the signal after everything that has been launched.
func (q *Queue) Idle() Signal {
	q.Release(nil)
	return q.signalAt(0)
}

// Room returns the signal after which the queue is short enough for recording to go on.
func (q *Queue) Room() Signal { return q.signalAt(q.mostInFlight + maxWaiting) }

// Mark is Idle, with the time at which it is reached.
func (q *Queue) Mark() *Mark { return q.markAfter(func(*job) bool { return true }) }

// AfterCollectives returns the signal after every launch that other ranks take part in.
func (q *Queue) AfterCollectives() Signal {
	return q.markAfter(func(j *job) bool { return j.Collective != nil }).Signal
}

// AfterChecks returns the signal after every batch in which a check may fail.
func (q *Queue) AfterChecks() Signal {
	return q.markAfter(func(j *job) bool { return j.Batch.IsDoubtful }).Signal
}

// AfterAdmissions returns the signal after every launch that was not known to compile and fit when it was made.
// In a loop that has settled there are none.
func (q *Queue) AfterAdmissions() Signal {
	return q.markAfter(func(j *job) bool { return j.isInDoubt }).Signal
}

// signalAt returns the point at which at most the given number of the present jobs remain.
func (q *Queue) signalAt(remaining int) Signal {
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

// markAfter returns the point after the last of the present jobs that matches. It releases any that is held.
func (q *Queue) markAfter(matches func(*job) bool) *Mark {
	q.lock.Lock()
	defer q.lock.Unlock()
	if slices.ContainsFunc(q.held, matches) {
		q.release(len(q.held))
	}
	for _, j := range slices.Backward(q.jobs) {
		if matches(j) {
			members := j.members()
			return &Mark{Signal: j.done, after: members[len(members)-1]}
		}
	}
	return &Mark{made: time.Now()}
}
