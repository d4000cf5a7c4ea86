package dispatch

import (
	"cmp"
	"errors"
	"time"

	"torchtpu-go/internal/device"
)

// At exit, work that cannot fail a check has this long to end.
const stopPatience = 200 * time.Millisecond

// Drain lets the work that other ranks count on end. The device stays usable, for the script's own exit handlers.
func (e *Engine) Drain() { e.groups.failedSends = e.drainGroups() }

// Stop drops the work that is left, whose results nobody can read any more. But a call that would have raised on the CPU must
// not pass for a success, so if the script has ended well, its checks are seen to their end first. Stop returns the failures
// that nobody has been given, and whether the plugin is still at work, and would crash if it were torn down.
func (e *Engine) Stop(hasEndedWell bool, warn func(string)) (isBusy bool, unread error) {
	for _, d := range e.runtime.Devices {
		// A collective that is still under way waits for a rank that will not come.
		if !hasEndedWell || !d.AfterCollectives().IsPassed() {
			continue
		}
		e.locked(func() {
			if d.HasAnyChecks() {
				d.FlushAll()
			}
		})
		_ = d.AfterChecks().Wait(never)
	}
	for _, d := range e.runtime.Devices {
		d.Judge()
		e.locked(func() { unread = errors.Join(unread, d.UnseenError()) })
	}
	e.runtime.Compiler.Stop()
	deadline := time.Now().Add(stopPatience)
	for _, d := range e.runtime.Devices {
		isBusy = !d.Idle().WaitFor(time.Until(deadline)) || isBusy
	}
	for _, entry := range e.runtime.Compiler.Building() {
		// What has been compiled is worth storing.
		if device.Fence(entry.Ready()).WaitFor(time.Until(deadline)) {
			<-entry.Finished()
		} else {
			isBusy = true
		}
	}
	for warning := e.runtime.TakeWarning(); warning != nil; warning = e.runtime.TakeWarning() {
		warn(*warning)
	}
	return isBusy || e.planner.pending != nil || e.hasAbandonedWaits(), cmp.Or(unread, e.groups.failedSends)
}
