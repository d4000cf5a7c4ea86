package stream

import (
	"errors"
	"slices"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/tape"
)

// This file says when a thread looks for failures, and when it is given its error. Package outcome has the rule itself.

// A thread that has ended never takes its error, so only the latest threads' are kept.
const maxFailedThreads = 1 << 10

// Caller is a thread that may have to wait. Methods that take one must be called without the lock.
type Caller struct {
	tape.Caller
	// Device is the index of the one that it has named.
	Device int
	// Interrupted is polled during waits.
	Interrupted func() bool
}

// retry is the panic of a request that must wait for something first. It is thrown under the lock, before the request
// has changed anything. Once it has been called without the lock, the request is served again from its start.
type retry func(*Caller) error

// Serve runs a request, and again after each wait that it needs. It never panics.
func Serve(c *Caller, serve func() error) (err error) {
	defer fault.Recover(&err)
	for {
		wait, err := serveOnce(serve)
		if wait == nil {
			return err
		}
		if err := wait(c); err != nil {
			return err
		}
	}
}

func serveOnce(serve func() error) (wait retry, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			if wait, _ = cause.(retry); wait == nil {
				panic(cause)
			}
		}
	}()
	return nil, serve()
}

// BeginCall is Enter for a call that records work. It may have the request retried.
func (s *Stream) BeginCall(caller tape.Caller) {
	s.Enter(caller)
	switch {
	case s.Span.IsMet():
		panic(retry(s.Settle))
	case s.own.isShort && s.Transaction == 0:
		s.own.isShort = false
		panic(retry(func(c *Caller) error { return s.RaiseEarly(c, false) }))
	case s.own.IsFull():
		panic(retry(func(c *Caller) error { return s.Await(c, s.Queue.Idle()) }))
	}
	// Each device has its own queue, and would know nothing of a failure on another.
	for _, other := range s.backend.Streams {
		if other == s || other.IsCapturing.Load() {
			continue
		}
		if t := other.threadOf(caller.Thread); t != nil && t.hasWorked() && t.Calls > t.awaited && t.Transaction == 0 {
			other.flush(t)
			t.awaited = t.Calls
			panic(retry(func(c *Caller) error { return other.RaiseEarly(c, false) }))
		}
	}
}

// MustLook reports whether the present thread's next call may have to wait, or be given an error. If not, that holds for
// the later ones too, until another thread takes the lock or its own journal is full.
func (s *Stream) MustLook() bool {
	return s.Span.IsMet() || s.own.isShort || s.own.IsFull() || slices.ContainsFunc(s.threads, func(t *thread) bool { return t != s.own && t.LastWrite > t.Span.Awaited })
}

// AwaitWriter has the request retried if a storage's value is another thread's write, which may yet be undone.
func (s *Stream) AwaitWriter(v *tape.Value) {
	if v == nil || !s.MayBeUndone(v) {
		return
	}
	made := v.Made
	for _, t := range s.threads {
		if t.Span == made.Span {
			s.flush(t)
		}
	}
	s.issueTransactions()
	panic(retry(func(c *Caller) error {
		err := s.Await(c, s.Queue.Idle())
		if err == nil {
			s.backend.Locked(func() { made.Span.Awaited = max(made.Span.Awaited, made.At) })
		}
		return err
	}))
}

// Await passes some signals, and undoes the writes of the calls that are then known to be void, whichever thread made them.
func (s *Stream) Await(c *Caller, signals ...device.Signal) error {
	for _, signal := range signals {
		if err := signal.Wait(c.Interrupted); err != nil {
			return err
		}
	}
	s.Queue.ReadFlags()
	s.backend.Lock()
	defer s.backend.Unlock()
	if s.IsCapturing.Load() {
		return nil
	}
	excess := len(s.threads) - maxFailedThreads
	s.threads = slices.DeleteFunc(s.threads, func(t *thread) bool {
		if t.Settle(); t.IsIdle() {
			t.Span.Awaited = max(t.Span.Awaited, t.Calls)
		}
		excess--
		return t != s.own && t.IsIdle() && (t.Span.Failure() == nil || excess >= 0)
	})
	return nil
}

// TakeError gives the thread its error, if Await has found one.
func (s *Stream) TakeError(c *Caller) error {
	s.backend.Lock()
	defer s.backend.Unlock()
	if s.Enter(c.Caller); !s.own.HasFinalError() {
		return nil
	}
	// The pending calls are void too. The device skips them, and tells the other ranks.
	s.Flush()
	return s.own.TakeError()
}

// Settle waits for all that has been launched, and gives the thread its error.
func (s *Stream) Settle(c *Caller) error {
	s.backend.Locked(s.issueTransactions)
	if err := s.Await(c, s.Queue.Idle()); err != nil {
		return err
	}
	return s.TakeError(c)
}

// Synchronize is Settle for all that has been recorded.
func (s *Stream) Synchronize(c *Caller) error {
	s.backend.Locked(s.FlushAll)
	return s.Settle(c)
}

// RaiseEarly gives the thread its error without waiting for more than it must: for the checks that are not known to
// pass, and the programs that are not known to compile and fit. In most loops that have settled there are none.
func (s *Stream) RaiseEarly(c *Caller, awaitsCollectives bool) error {
	var hasWorked bool
	s.backend.Locked(func() {
		if s.Enter(c.Caller); s.own.inBackward || s.HasChecks() || len(s.own.downloads) > 0 {
			s.Flush()
		}
		s.endWindow(s.own)
		hasWorked = s.own.hasWorked()
	})
	if !hasWorked && s != s.backend.Streams[c.Device] {
		// None of its failures can be this thread's, and to wait would release the launches that another thread holds.
		return nil
	}
	exchanges := s.Queue.AfterCollectives()
	if s != s.backend.Streams[c.Device] && !exchanges.IsPassed() {
		// The device is another rank's, in a thread of this process, and may be waiting for this one.
		return nil
	}
	if !awaitsCollectives {
		exchanges = nil
	}
	if err := s.Await(c, s.Queue.AfterChecks(), s.Queue.AfterAdmissions(), exchanges); err != nil {
		return err
	}
	var hasFailed bool
	s.backend.Locked(func() {
		s.Enter(c.Caller)
		hasFailed = s.Span.Failure() != nil
	})
	if hasFailed {
		return s.Settle(c)
	}
	return nil
}

// FinishChecks sees every check to its end, since the process is about to exit. It must be called without the lock.
func (s *Stream) FinishChecks() {
	s.backend.Locked(func() {
		if slices.ContainsFunc(s.threads, func(t *thread) bool { return t.HasChecks() }) {
			s.FlushAll()
		}
	})
	_ = s.Queue.AfterChecks().Wait(nil)
}

// UnseenError returns the failures that no thread has been given. It must be called without the lock.
func (s *Stream) UnseenError() (err error) {
	s.Queue.ReadFlags()
	s.backend.Lock()
	defer s.backend.Unlock()
	for _, t := range s.threads {
		if f := t.Span.Failure(); f != nil && !t.Span.IsMet() {
			err = errors.Join(err, f.Error())
		}
	}
	return err
}
