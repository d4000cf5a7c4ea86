package graph

import "slices"

// Threads take turns at random, so ops recorded in the order of their arrival would never repeat. Each thread
// therefore has a sequence of its own. Values never change, so sequences may be cut in any order, provided that
// none uses a value that is pending in another.

// The work that a thread has left pending holds memory, so it is cut after this many cuts of other threads.
const maxParkedCuts = 1 << 10

// sequence is the pending work of one thread.
type sequence struct {
	thread int32
	nodes  []node
	cutter cutter
	// journal is the thread's, or nil until it is first needed.
	journal *journal
	// heldBytes is the device memory that only pending work keeps alive.
	heldBytes int
	// InBackward says whether the thread's last op came from a backward pass.
	InBackward bool
	// parkedAt is the recorder's count of cuts when another thread took over.
	parkedAt int
}

// Enter says who is behind the ops recorded from now on, and so in whose sequence they go.
func (r *Recorder) Enter(caller Caller) {
	r.Caller = caller
	thread := int32(caller.Thread)
	if thread == r.thread {
		return
	}
	if len(r.nodes) > 0 {
		r.parkedAt = r.cuts
		r.parked = append(r.parked, r.sequence)
	}
	r.sequence = sequence{thread: thread}
	if i := slices.IndexFunc(r.parked, func(s sequence) bool { return s.thread == thread }); i >= 0 {
		r.sequence = r.parked[i]
		r.parked = slices.Delete(r.parked, i, i+1)
	}
}

// CutThread returns the thread whose work a cut is launching. That need not be the caller's thread.
func (r *Recorder) CutThread() int { return int(r.thread) }

// FlushAll cuts the pending work of every thread.
func (r *Recorder) FlushAll() {
	r.flushParked(func(*sequence) bool { return true })
	r.Flush()
	r.IssueSteps()
}

// FlushFor issues the work that a value waits for, and cuts that of the present thread, whose failure a read is to raise.
func (r *Recorder) FlushFor(v *Value) {
	r.claim(v)
	r.Flush()
	r.issueHeldBack(v.cell)
}

// claim cuts the work of another thread, if a value is pending there.
func (r *Recorder) claim(v *Value) {
	if v.cell == nil && v.thread != r.thread {
		r.flushParked(func(s *sequence) bool { return s.thread == v.thread })
	}
}

func (r *Recorder) flushStale() {
	r.flushParked(func(s *sequence) bool { return r.cuts-s.parkedAt > maxParkedCuts })
}

// flushParked cuts the sequences of the other threads that match. The present one may be in the middle of an op.
func (r *Recorder) flushParked(matches func(*sequence) bool) {
	for i := 0; i < len(r.parked); {
		if !matches(&r.parked[i]) {
			i++
			continue
		}
		own := r.sequence
		r.sequence = r.parked[i]
		r.parked = slices.Delete(r.parked, i, i+1)
		r.Flush()
		r.sequence = own
	}
}
