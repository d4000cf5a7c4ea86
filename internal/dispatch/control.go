package dispatch

import (
	"time"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/plan"
)

// Description says what "tpu" stands for in this process.
type Description struct {
	Platform string       `json:"platform"`
	Devices  []Properties `json:"devices"`
	Verifies bool         `json:"verifies"`
}

// Properties describe one device.
type Properties struct {
	Name        string `json:"name"`
	TotalMemory int    `json:"total_memory"`
	Place       []int  `json:"place"`
}

func (e *Engine) Describe() Description {
	description := Description{Platform: e.runtime.Platform, Verifies: e.runtime.Compiler.Verifies}
	for _, d := range e.runtime.Devices {
		description.Devices = append(description.Devices, Properties{d.Hardware.Kind, d.Limit, d.Hardware.Place})
	}
	return description
}

// AwaitBuilds waits a moment, and reports whether each launch so far has been counted as a compile or a
// load, and stored. Python calls it in a loop, so that signals get through.
func (e *Engine) AwaitBuilds() bool {
	for _, entry := range e.runtime.Compiler.Building() {
		if !device.Fence(entry.Finished()).WaitFor(50 * time.Millisecond) {
			return false
		}
	}
	return true
}

func (e *Engine) Stats() (stats device.Stats) {
	e.locked(func() { stats = e.runtime.Counters.Stats() })
	return stats
}

func (e *Engine) ResetStats() { e.locked(e.runtime.Counters.Reset) }

// LoadGraph and StoreGraph keep captured graphs in the cache on disk.
func (e *Engine) LoadGraph(name string) []byte { return e.runtime.Compiler.LoadGraph(name) }
func (e *Engine) StoreGraph(name string, payload []byte) {
	e.runtime.Compiler.StoreGraph(name, payload)
}

// Flush launches the pending work of every device, and does not wait for it.
func (e *Engine) Flush() {
	for _, d := range e.runtime.Devices {
		e.locked(d.FlushAll)
	}
}

// SwapTimeline starts or ends the collecting of spans, and returns those of the work so far.
func (e *Engine) SwapTimeline(on bool) []device.Span {
	e.Flush()
	for _, d := range e.runtime.Devices {
		_ = d.Idle().Wait(never)
	}
	return e.runtime.Timeline.Swap(on)
}

// CompileFor compiles a captured program for a TPU topology.
func (e *Engine) CompileFor(topology string, program plan.Program) (plan.Cost, error) {
	return plan.NewEstimator(e.planner.machine).Compile(topology, program)
}

// Estimate says what the launches of captured programs would cost on a TPU.
func (e *Engine) Estimate(topology string, programs []plan.Program) (plan.Estimate, error) {
	return plan.NewEstimator(e.planner.machine).Estimate(topology, programs)
}
