package dispatch

import (
	"errors"

	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/plan"
)

// Description says what "tpu" stands for in this process.
type Description struct {
	Platform string       `json:"platform"`
	Devices  []Properties `json:"devices"`
}

// Properties describe one device.
type Properties struct {
	Name        string `json:"name"`
	TotalMemory int    `json:"total_memory"`
}

func (e *Engine) Describe() Description {
	description := Description{Platform: e.runtime.Platform}
	for _, d := range e.runtime.Devices {
		description.Devices = append(description.Devices, Properties{d.Hardware.Kind, d.MemoryLimit()})
	}
	return description
}

// finishBuilds waits until each launch so far has been counted as a compile or a load, and stored.
func (e *Engine) finishBuilds() {
	var entries []*cache.Entry
	e.locked(func() { entries = e.runtime.Building() })
	for _, entry := range entries {
		<-entry.Finished()
	}
}

func (e *Engine) Stats() (stats device.Stats) {
	e.finishBuilds()
	e.locked(func() { stats = e.runtime.Counters.Stats() })
	return stats
}

func (e *Engine) ResetStats() {
	e.finishBuilds()
	e.locked(e.runtime.Counters.Reset)
}

// LoadGraph and StoreGraph keep captured graphs in the cache on disk.
func (e *Engine) LoadGraph(name string) []byte           { return e.runtime.LoadGraph(name) }
func (e *Engine) StoreGraph(name string, payload []byte) { e.runtime.StoreGraph(name, payload) }

// Flush launches the pending work of every device, and does not wait for it.
func (e *Engine) Flush() {
	for _, d := range e.runtime.Devices {
		e.locked(d.Flush)
	}
}

// EndStep is Flush for the end of an optimizer step.
func (e *Engine) EndStep() {
	e.Flush()
	e.locked(e.runtime.Shaper.EndStep)
}

// SwapPrecision sets the precision of the products recorded from now on, and returns the last one.
func (e *Engine) SwapPrecision(precision hlo.Precision) (last hlo.Precision) {
	e.locked(func() { last, e.precision = e.precision, min(precision, hlo.Highest) })
	return last
}

// SwapPadding sets when programs are padded from now on, and returns the last mode.
func (e *Engine) SwapPadding(mode bucket.Mode) (last bucket.Mode) {
	e.Flush()
	e.locked(func() { last = e.runtime.Shaper.SwapMode(mode) })
	return last
}

// SwapDry starts or ends a dry run, and returns whether one was under way.
func (e *Engine) SwapDry(isDry bool) (wasDry bool) {
	e.Flush()
	e.locked(func() { wasDry, e.runtime.IsDry = e.runtime.IsDry, isDry })
	return wasDry
}

// CompileFor compiles a captured module for a TPU topology.
func (e *Engine) CompileFor(topology, module string) (plan.Cost, error) {
	return plan.Compile(e.host, topology, module)
}

// Estimate says what the launches of captured programs would cost on a TPU.
func (e *Engine) Estimate(topology string, programs []plan.Program) (plan.Estimate, error) {
	return plan.NewEstimate(e.host, topology, programs)
}

// Stop drops the work that has not begun and waits for the rest, since a plugin crashes if the
// process exits under it. It returns the warning and the failures that nobody has seen.
func (e *Engine) Stop() (warning *string, unread error) {
	e.runtime.Stop()
	for _, d := range e.runtime.Devices {
		_ = d.Idle().Wait(func() bool { return false })
		unread = errors.Join(unread, d.TakeError())
	}
	e.finishBuilds()
	return e.runtime.Warning.Swap(nil), unread
}
