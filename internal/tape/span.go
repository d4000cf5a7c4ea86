package tape

import (
	"math"
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/fault"
)

// A call runs long after it was made, so its failure is found when the thread has already gone on. On the CPU that
// thread would have made no further call. So the failing call is void, as is each later call of its thread, until the
// thread has been given the error. A void call's results have no values, and package outcome undoes its writes.

// Position numbers the calls of one thread on one device, from one up. A transaction and a replay each count as one call.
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

	// The rest needs the recording lock. FirstDoubt is the first launched call that may yet turn out to have
	// failed a check, or zero. The thread's work has been awaited as far as Awaited.
	FirstDoubt, Awaited Position
}

// Failure is the first call of a span that is known to have failed.
type Failure struct {
	At  Position
	Err error
	// Cause is set if the call failed only because it used a void value. It is that value's span, and Err is its error.
	Cause *Span
}

// Failure returns nil if no call is known to have failed.
func (s *Span) Failure() *Failure { return s.failure.Load() }

// FailedAt returns the first void call, or Never.
func (s *Span) FailedAt() Position {
	if f := s.Failure(); f != nil {
		return f.At
	}
	return Never
}

// Fail notes that a call has failed, unless an earlier one has.
func (s *Span) Fail(at Position, err error) { s.Note(Failure{At: at, Err: err}) }

// FailLate notes a failure that was found after later calls had been issued. Those cannot be taken back, so the error
// belongs to the next call, as that of an asynchronous collective belongs to its wait.
func (s *Span) FailLate(err error) { s.Fail(0, err) }

// Note is Fail for a failure that may have a cause.
func (s *Span) Note(f Failure) {
	s.lock.Lock()
	defer s.lock.Unlock()
	if f.At == 0 {
		f.At = s.issued + 1
	}
	if f.At < s.FailedAt() {
		s.failure.Store(&f)
	}
}

// Issue notes that the device is taking up the calls as far as last.
func (s *Span) Issue(last Position) {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.issued = max(s.issued, last)
}

// Meet marks a failed span, and those whose void values made it fail.
func (s *Span) Meet() {
	for s != nil && !s.isMet.Swap(true) {
		s = s.Failure().Cause
	}
}

// IsMet reports whether any thread has met the failure. That is when a thread that never reads is given it.
func (s *Span) IsMet() bool { return s.isMet.Load() }

// Error returns what the call would have raised.
func (f *Failure) Error() error {
	if f.Cause != nil {
		return f.ofValue()
	}
	return f.Err
}

func (f *Failure) ofValue() error {
	return fault.New(fault.KindOf(f.Err), "a tensor has no values, since it was made by a call that failed, or after one: %v", f.Err)
}

// Stamp names a call. The zero Stamp is never void.
type Stamp struct {
	Span *Span
	At   Position
}

// IsVoid reports whether the call is known to be void.
func (s Stamp) IsVoid() bool { return s.Span != nil && s.At >= s.Span.FailedAt() }

// Within returns the call's position in a span. A call of any other span counts as coming before all of it.
func (s Stamp) Within(span *Span) Position {
	if s.Span != span {
		return 0
	}
	return s.At
}
