package stream

import (
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/recompute"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/schedule/padding"
	"torchtpu-go/internal/tape"
)

// The work that a thread has left pending holds memory, so it is cut after this many cuts of other threads. That is not tuned.
const maxIdleCuts = 1 << 10

// Stream is the work of one device. Its methods need the recording lock, unless they take a Caller.
type Stream struct {
	tape.Tape
	// Device is where its launches and transfers go for now: its Queue, or its Dry run.
	Device device.Device
	Queue  *device.Queue
	Dry    *device.Dry
	// IsCapturing says that a capture has all of its storages. Reading it needs no lock.
	IsCapturing atomic.Bool
	// These count the blocks whose collectives join the programs around them. In Promises, the user has said that
	// all ranks run the same ops. Graphs are compiled ones, in which they may differ.
	Promises, Graphs int

	backend *Backend
	// threads holds those with calls that are not known to stand, in the order of their arrival. own is the present caller's.
	threads []*thread
	own     *thread
	cuts    int
	// These are reused from cut to cut.
	work            tape.Work
	inputs, outputs []*tape.Value
	room            room
}

type thread struct {
	*outcome.Journal
	// These describe its last op.
	inBackward, isDeterministic bool
	// leftAt is the count of cuts when another thread took over.
	leftAt int
	// awaited is the last call whose failure it has looked for, on its way to another device or to a lack of memory.
	awaited tape.Position
	// members holds the launches in its window.
	window      schedule.Window
	members     []*outcome.Launch
	hasLaunched bool
	// isTight says that the tensors of its present pass have not all fitted. isShort says that a launch may not.
	isTight, isShort bool
	// downloads holds those whose values have yet to be cut.
	downloads []download
}

func newStream(b *Backend, q *device.Queue) *Stream {
	s := &Stream{Device: q, Queue: q, Dry: &device.Dry{Queue: q}, backend: b, own: &thread{}}
	s.Steps, s.Claim = &b.Steps, func(t *tape.Thread) { s.flush(s.threadOf(t.ID)) }
	s.room.launches, s.room.kept = recompute.New(&s.Memory), map[*tape.Value]int{}
	s.switchTo(0)
	return s
}

// hasWorked is false for a thread that has only opened transactions here, as an optimizer's step does on every device.
func (t *thread) hasWorked() bool { return t.hasLaunched || len(t.Nodes)+len(t.Writes) > 0 }

// threadOf returns nil for a thread that has nothing under way.
func (s *Stream) threadOf(id int) *thread {
	if i := slices.IndexFunc(s.threads, func(t *thread) bool { return t.ID == id }); i >= 0 {
		return s.threads[i]
	}
	return nil
}

// Enter says who is behind the ops recorded from now on.
func (s *Stream) Enter(caller tape.Caller) {
	if s.Caller = caller; caller.Thread != s.ID {
		s.switchTo(caller.Thread)
	}
}

func (s *Stream) switchTo(id int) {
	s.own.leftAt = s.cuts
	if s.own = s.threadOf(id); s.own == nil {
		t := &thread{}
		t.Journal = outcome.NewJournal(id, &s.Memory, s.Queue.Limit(), func(b *outcome.Batch) bool { return s.issue(t, b) })
		s.own, s.threads = t, append(s.threads, t)
	}
	s.Thread = s.own.Thread
}

// BeginOp cuts where the present caller's op is of another sort than its last. The end of a backward pass is a natural place.
func (s *Stream) BeginOp() {
	t, endsBackward := s.own, s.own.inBackward && !s.Caller.InBackward
	if endsBackward || t.isDeterministic != s.Caller.IsDeterministic {
		s.Flush()
	} else if !t.inBackward && s.Caller.InBackward && schedule.IsDueBeforeBackward(t.Thread) {
		s.Flush()
	}
	if endsBackward {
		s.Steps.EndBackward()
		t.InForward, t.isTight = false, false
		s.endPins(t)
	}
	t.inBackward, t.isDeterministic = s.Caller.InBackward, s.Caller.IsDeterministic
}

// IsLike reports whether BeginOp would have nothing to do for a caller.
func (s *Stream) IsLike(c tape.Caller) bool {
	return s.ID == c.Thread && s.own.inBackward == c.InBackward && s.own.isDeterministic == c.IsDeterministic
}

// EndOp marks the end of an op, and makes a cut if one is due.
func (s *Stream) EndOp(kind tape.OpKind) {
	s.Tape.EndOp(kind)
	switch schedule.Due(s.Thread) {
	case schedule.Last:
		s.CutAll()
	case schedule.Next:
		s.cut(s.own, s.policy(s.own, schedule.Next))
	}
}

// On returns the stream's tape.
func (s *Stream) On() *tape.Tape { return &s.Tape }

// NextKey draws a random key.
func (s *Stream) NextKey(g *kernel.Generator) uint64 { return g.NextKey() }

// Alone gives what a function records programs of its own, so that it is compiled once whatever surrounds it. They are cut
// only once its outputs have been stored, since only then is it known which inputs can be donated.
func (s *Stream) Alone(isChain bool, record func()) {
	// One kernel of a graph with collectives waits for those.
	if !isChain && s.Graphs > 0 {
		record()
		return
	}
	s.alone(s.policy(s.own, schedule.Links), record)
}

// Replay is Alone for a captured graph, which happens whole or not at all. Its sizes never change, so padding could only slow it down.
func (s *Stream) Replay(options map[string]string, record func()) {
	policy := s.policy(s.own, schedule.Links)
	if policy.IsOneCall, policy.Padding = true, padding.Off; len(options) > 0 {
		policy.Options = options
	}
	s.alone(policy, record)
}

func (s *Stream) alone(policy schedule.Policy, record func()) {
	s.Flush()
	record()
	s.cut(s.own, policy)
	s.Flush()
}

func (s *Stream) policy(t *thread, cut schedule.Cut) schedule.Policy {
	p := s.backend.PolicyOf(t.ID)
	p.Cut, p.IsDeterministic, p.IsOneCall, p.PinsStarts = cut, t.isDeterministic, t.Transaction != 0, s.backend.Compiler.Target.PinsStarts
	p.Room = s.roomOf(t)
	return p
}

// Flush cuts all the pending work of the present thread.
func (s *Stream) Flush() { s.flush(s.own) }

// CutAll is Flush for a collective, which goes on with the thread's window.
func (s *Stream) CutAll() { s.cutAll(s.own) }

func (s *Stream) flush(t *thread) {
	s.cutAll(t)
	s.endWindow(t)
	s.announceRecomputing()
}

func (s *Stream) cutAll(t *thread) {
	for len(t.Nodes)+len(t.Writes) > 0 {
		s.cut(t, s.policy(t, schedule.Last))
	}
	t.Restart()
}

// FlushOthers cuts the pending work of the other threads. The present one may be in the middle of an op.
func (s *Stream) FlushOthers() {
	for _, t := range s.threads {
		if t != s.own && len(t.Nodes) > 0 {
			s.flush(t)
		}
	}
}

// FlushAll cuts and issues the pending work of every thread.
func (s *Stream) FlushAll() {
	s.FlushOthers()
	s.Flush()
	s.issueTransactions()
}

func (s *Stream) issueTransactions() {
	for _, t := range s.threads {
		t.IssueEarly()
		s.endWindow(t)
	}
}

// issueHeldBack issues the transaction that a cell waits for, if it does.
func (s *Stream) issueHeldBack(c *tape.Cell) {
	if c.HeldBackBy != nil {
		s.threadOf(c.HeldBackBy.ID).IssueEarly()
	}
}

// cut plans some of a thread's work, and launches it.
func (s *Stream) cut(t *thread, policy schedule.Policy) {
	t.Close(s.Steps.Now())
	t.hasLaunched = true
	t.Prepare(slices.ContainsFunc(s.threads, func(other *thread) bool { return other != t && other.Span.FirstDoubt != 0 }))
	s.work.Read(t.Thread)
	planned := schedule.Plan(&s.work, s.backend.History, policy)
	if s.backend.printsSchedules {
		fmt.Fprint(os.Stderr, planned)
	}
	for _, i := range planned.Dead {
		t.Nodes[i].Drop()
	}
	if policy.IsOneCall && slices.ContainsFunc(planned.Launches, func(l schedule.Launch) bool { return l.Exact.Devices() != nil }) {
		// Whether the other ranks come cannot be known in advance, so nothing before a collective may be for good.
		t.IssueEarly()
	}
	t.Cut(planned.Count, policy.IsOneCall, func() { s.bind(t, &planned) })
	t.Remove(planned.Count)
	s.work.Clear()
	t.Repeat, s.cuts = planned.Repeat, s.cuts+1
	for _, other := range s.threads {
		if t == s.own && other != t && len(other.Nodes) > 0 && s.cuts-other.leftAt > maxIdleCuts {
			s.flush(other)
		}
	}
}
