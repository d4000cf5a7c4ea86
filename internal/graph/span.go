package graph

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/fault"
)

// A call runs long after it was made, so its failure is found when the thread has already gone on. On the CPU that
// thread would have made no further call. So the failing call is void, as is each later call of its thread, until the
// thread has been given the error. A void call's results have no values, and its writes are undone: see journal.

// Position numbers the calls of one thread on one device, from one up. A step and a replay each count as one call.
type Position int64

// Never comes after every call.
const Never Position = math.MaxInt64

// Span is the calls that a thread makes between two errors. It is safe for concurrent use.
type Span struct {
	failure atomic.Pointer[Failure]
	// isMet says that some thread has been given the failure, or an error that follows from it.
	isMet atomic.Bool

	lock sync.Mutex
	// issued is the last call that the device has taken up. It needs the lock.
	issued Position

	// The rest needs the recording lock. firstDoubt is the first launched call that may yet turn out to have
	// failed a check, or zero. The thread's work has been awaited as far as awaited.
	firstDoubt, awaited Position
}

// Failure is the first call of a span that is known to have failed.
type Failure struct {
	At  Position
	Err error
	// cause is set if the call failed only because it used a void value. It is that value's span, and Err is its error.
	cause *Span
}

// FailedAt returns the first void call, or Never.
func (s *Span) FailedAt() Position {
	if f := s.failure.Load(); f != nil {
		return f.At
	}
	return Never
}

// Fail notes that a call has failed, unless an earlier one has.
func (s *Span) Fail(at Position, err error) { s.fail(&Failure{At: at, Err: err}) }

// FailAsEarly moves the span's failure to an earlier call, which cannot run without the one that has failed.
func (s *Span) FailAsEarly(at Position) {
	f := *s.failure.Load()
	f.At = at
	s.fail(&f)
}

// FailLate notes a failure that was found after later calls had been issued. Those cannot be taken back, so the error
// belongs to the next call, as that of an asynchronous collective belongs to its wait.
func (s *Span) FailLate(err error) { s.fail(&Failure{Err: err}) }

func (s *Span) fail(f *Failure) {
	s.lock.Lock()
	defer s.lock.Unlock()
	if f.At == 0 {
		f.At = s.issued + 1
	}
	if f.At < s.FailedAt() {
		s.failure.Store(f)
	}
}

// Issue notes that the device is taking up the calls as far as last.
func (s *Span) Issue(last Position) {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.issued = max(s.issued, last)
}

// meet marks a failed span, and those whose void values made it fail.
func (s *Span) meet() {
	for s != nil && !s.isMet.Swap(true) {
		s = s.failure.Load().cause
	}
}

// Error returns what the call would have raised.
func (f *Failure) Error() error {
	if f.cause != nil {
		return f.ofValue()
	}
	return f.Err
}

func (f *Failure) ofValue() error {
	return fault.New(fault.KindOf(f.Err), "a tensor has no values, since it was made by a call that failed, or after one: %v", f.Err)
}

// stamp names a call. The zero stamp is never void.
type stamp struct {
	span *Span
	at   Position
}

func (s stamp) isVoid() bool { return s.span != nil && s.at >= s.span.FailedAt() }

// within returns the call's position in a span. A call of any other span counts as coming before all of it.
func (s stamp) within(span *Span) Position {
	if s.span != span {
		return 0
	}
	return s.at
}

// IsVoid reports whether the value's call is known to be void. It needs the recording lock.
func (v *Value) IsVoid() bool { return v.made.isVoid() }

// IsVoid reports whether the cell's call is known to be void.
func (c *Cell) IsVoid() bool { return c.made.isVoid() && !c.isRestored.Load() }

// Refusal returns the error for a read of a void cell.
func (c *Cell) Refusal() error {
	c.made.span.meet()
	return c.made.span.failure.Load().ofValue()
}

// CheckInputs fails the first call of the launch that uses a value which is known to be void, or has no buffer. The
// launches that fill its inputs must have been issued, or not yet begun.
func (l *Launch) CheckInputs() {
	for i, cell := range l.Inputs {
		if cell.Err == nil && !cell.IsVoid() {
			continue
		}
		f := &Failure{At: Never, Err: cell.Err}
		if cell.IsVoid() {
			f.Err, f.cause = cell.made.span.failure.Load().Err, cell.made.span
		}
		l.Exact.EachInputUse(func(input, position, _ int) {
			if input == i {
				f.At = min(f.At, l.Calls[position])
			}
		})
		l.Batch.Span.fail(f)
	}
}

// FirstDoubt returns the first call of the launch with a check that may fail.
func (l *Launch) FirstDoubt() Position {
	first, mayFail := Never, l.MayFail
	for position, kernel := range l.Exact.Kernels {
		if slices.Contains(mayFail[:len(kernel.Checks)], true) {
			first = min(first, l.Calls[position])
		}
		mayFail = mayFail[len(kernel.Checks):]
	}
	return first
}

// Judge fails the first call of a launch that has ended, if its verdict shows a failed check or its inputs have turned out
// to be void. Earlier launches must have been judged.
func (l *Launch) Judge(verdict []byte) {
	if l.IsAside() {
		return
	}
	// A check on a void operand has judged made-up values, so the operand's own error comes first.
	l.CheckInputs()
	for position, kernel := range l.Exact.Kernels {
		for i := range kernel.Checks {
			if verdict[i] != 0 {
				l.Batch.Span.Fail(l.Calls[position], &kernel.Checks[i])
			}
		}
		verdict = verdict[len(kernel.Checks):]
	}
}
