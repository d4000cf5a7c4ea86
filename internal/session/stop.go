package session

import (
	"cmp"
	"errors"
	"time"

	"torchtpu-go/internal/device"
)

// At exit, work that cannot fail a check has this long to end.
const stopPatience = 200 * time.Millisecond

// Stop drops the work that is left, whose results nobody can read any more. But a call that would have raised on the CPU must
// not pass for a success, so if the script has ended well, its checks are seen to their end first. Stop returns the failures
// that nobody has been given, and whether the plugin is still at work, and would crash if it were torn down.
func (s *Session) Stop(hasEndedWell bool, warn func(string)) (isBusy bool, unread error) {
	s.backend.Locked(func() { s.backlog.isStopped = true })
	for _, d := range s.backend.Streams {
		// A collective that is still under way waits for a rank that will not come.
		if hasEndedWell && d.Queue.AfterCollectives().IsPassed() {
			d.FinishChecks()
		}
	}
	for _, d := range s.backend.Streams {
		unread = errors.Join(unread, d.UnseenError())
	}
	s.backend.Compiler.Stop()
	deadline := time.Now().Add(stopPatience)
	for _, d := range s.backend.Streams {
		isBusy = !d.Queue.Idle().WaitFor(time.Until(deadline)) || isBusy
	}
	for _, entry := range s.backend.Compiler.Building() {
		// What has been compiled is worth storing.
		if device.Signal(entry.Ready()).WaitFor(time.Until(deadline)) {
			<-entry.Finished()
		} else {
			isBusy = true
		}
	}
	for warning := s.backend.TakeWarning(); warning != nil; warning = s.backend.TakeWarning() {
		warn(*warning)
	}
	return isBusy || s.planner.pending != nil || s.hasAbandonedWaits(), cmp.Or(unread, s.groups.failedSends)
}
