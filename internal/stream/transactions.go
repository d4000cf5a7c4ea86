package stream

import (
	"cmp"
	"errors"

	"torchtpu-go/internal/outcome"
)

// A thread's transaction covers every device. Package outcome says what it is on each.

// onEach calls a function under the lock, as the caller's thread. A device that is being captured runs nothing.
func (b *Backend) onEach(c *Caller, visit func(*Stream)) {
	b.Lock()
	defer b.Unlock()
	for _, s := range b.Streams {
		if !s.IsCapturing.Load() {
			s.Enter(c.Caller)
			visit(s)
		}
	}
}

func (s *Stream) commit() { s.own.Commit(s.Flush) }

// raiseEarly is RaiseEarly for each device. On the host it waits for collectives too, so that a rank which has died is
// noticed before the optimizer's step, as it is with Gloo. A chip would idle for that, and undoes the transaction instead.
func (b *Backend) raiseEarly(c *Caller) error {
	for _, s := range b.Streams {
		if !s.IsCapturing.Load() {
			if err := s.RaiseEarly(c, b.Compiler.Target.IsOnHost); err != nil {
				return err
			}
		}
	}
	return nil
}

// Begin opens a transaction, unless an earlier call has failed.
func (b *Backend) Begin(c *Caller, id int) error {
	err := b.raiseEarly(c)
	if err == nil {
		b.onEach(c, func(s *Stream) { s.own.Begin(id) })
	}
	return err
}

// Pause ends the open transaction if it has written nothing, and reports whether that is so.
func (b *Backend) Pause(c *Caller) bool {
	hasWrites := false
	if b.onEach(c, func(s *Stream) { hasWrites = hasWrites || s.own.HasWrites() }); !hasWrites {
		b.onEach(c, (*Stream).commit)
	}
	return !hasWrites
}

// Commit ends the open transaction, and returns the id of the thread's oldest that may yet be undone, or zero.
func (b *Backend) Commit(c *Caller, endsStep bool) (oldest int, err error) {
	var used []*Stream
	b.onEach(c, func(s *Stream) {
		if s.own.HasWork() {
			used = append(used, s)
		}
		// The cut makes every step of a loop yield the same programs.
		if endsStep {
			s.Flush()
		}
	})
	if len(used) > 1 {
		// No device can make sure of another's launches, so each keeps its old values until all have run.
		b.onEach(c, (*Stream).Flush)
		for _, s := range used {
			if err := s.Settle(c); err != nil {
				_, other := b.Abandon(c)
				return 0, errors.Join(err, other)
			}
		}
	}
	if b.onEach(c, (*Stream).commit); endsStep {
		b.Locked(b.EndStep)
	}
	if err := b.raiseEarly(c); err != nil {
		return 0, err
	}
	b.onEach(c, func(s *Stream) {
		id := s.own.OldestTransaction()
		oldest = min(cmp.Or(oldest, id), cmp.Or(id, oldest))
	})
	return oldest, nil
}

// Abandon undoes the open transaction, and reports whether a backward pass was a part of it. It fails only if an earlier call has.
func (b *Backend) Abandon(c *Caller) (hasGradients bool, err error) {
	var used []*Stream
	b.onEach(c, func(s *Stream) {
		if s.own.HasWork() {
			used = append(used, s)
			s.Span.Fail(s.Transaction, outcome.ErrAbandoned)
			s.Flush()
		}
		s.commit()
	})
	for _, s := range used {
		var raised *outcome.Raised
		if failure := s.Settle(c); errors.Is(failure, outcome.ErrAbandoned) && errors.As(failure, &raised) {
			hasGradients = hasGradients || raised.HasGradients
		} else {
			err = cmp.Or(err, failure)
		}
	}
	return hasGradients, err
}
