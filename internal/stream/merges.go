package stream

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/schedule"
)

// issue hands a batch of a thread to the queue, and passes its launches through the thread's window. The queue keeps
// back those that the window holds. It reports whether the queue will End the batch.
func (s *Stream) issue(t *thread, b *outcome.Batch) (isQueued bool) {
	isQueued, t.hasLaunched = s.Queue.Issue(b), t.hasLaunched || len(b.Launches) > 0
	if b.IsOneCall {
		// It happens whole or not at all, so it shares no program with other calls.
		s.closeWindow(t)
	}
	for _, l := range b.Launches {
		// In deterministic mode history may change no bit, and a merged program might sum in another order.
		if l.IsUpkeep() || t.isDeterministic || l.Collective != nil && (l.Group == 0 || b.IsOneCall) {
			s.closeWindow(t)
			continue
		}
		m := schedule.Member{Program: l.Program, Inputs: l.Inputs, Outputs: l.Outputs, Group: l.Group, IsInDoubt: b.IsDoubtful}
		if t.window.EndsBefore(&m) {
			s.closeWindow(t)
		}
		if t.members = append(t.members, l); t.window.Add(m, s.backend.History, s.Steps.Now()) {
			s.closeWindow(t)
		}
	}
	if b.IsOneCall {
		s.closeWindow(t)
	}
	if t.window.IsHeld {
		s.Queue.Release(t.members[0])
	} else {
		s.Queue.Release(nil)
	}
	return isQueued
}

// endWindow is for when something is to wait for the thread's launches, or none will follow for a while.
func (s *Stream) endWindow(t *thread) {
	if len(t.members) > 0 {
		s.closeWindow(t)
		s.Queue.Release(nil)
	}
}

func (s *Stream) closeWindow(t *thread) {
	if len(t.members) == 0 {
		return
	}
	if merged := t.window.Close(s.backend.History, s.Steps.Now(), !s.Queue.HasGivenUp(t.members[0])); merged != nil {
		l := outcome.Merge(slices.Clone(t.members), merged.Program, merged.Inputs, merged.Outputs)
		if submitted, isMerged := s.Device.Merge(l); isMerged {
			s.backend.Counters.launches = max(s.backend.Counters.launches-len(l.Parts)+1, 0)
			// A fault in a report must not undo the work.
			_ = fault.Catch(func() { s.backend.Observe(l, submitted) })
		}
	}
	clear(t.members)
	t.members = t.members[:0]
}
