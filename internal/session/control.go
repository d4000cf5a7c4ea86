package session

import (
	"fmt"
	"time"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/stream"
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

func (c core) Describe() Description {
	description := Description{Platform: c.backend.Platform, Verifies: c.backend.Compiler.Verifies}
	for _, d := range c.backend.Streams {
		description.Devices = append(description.Devices, Properties{d.Queue.Hardware.Kind, d.Queue.Total, d.Queue.Hardware.Place})
	}
	return description
}

// AwaitBuilds waits a moment, and reports whether each launch so far has been counted as a compile or a
// load, and stored. Python calls it in a loop, so that signals get through.
func (c core) AwaitBuilds() bool {
	for _, entry := range c.backend.Compiler.Building() {
		if !device.Signal(entry.Finished()).WaitFor(50 * time.Millisecond) {
			return false
		}
	}
	return true
}

func (c core) Stats() (stats stream.Stats) {
	c.backend.Locked(func() { stats = c.backend.Counters.Stats() })
	return stats
}

func (c core) ResetStats() { c.backend.Locked(c.backend.Counters.Reset) }

// LoadGraph and StoreGraph keep traced graphs in the cache on disk.
func (c core) LoadGraph(name string) []byte { return c.backend.Compiler.LoadGraph(name) }
func (c core) StoreGraph(name string, payload []byte) {
	c.backend.Compiler.StoreGraph(name, payload)
}

// History and ResetHistory give the schedule's, once the work so far has been cut.
func (c core) History() (text string) {
	c.backend.Flush()
	c.backend.Locked(func() { text = fmt.Sprintf("steps: %d\n%v", c.backend.Steps.Now()-1, c.backend.History) })
	return text
}

func (c core) ResetHistory() {
	c.backend.Flush()
	c.backend.Locked(c.backend.History.Reset)
}

// DropFunction frees all that was built from a Python function that will not be called again.
func (c core) DropFunction(number int) { c.backend.Locked(func() { c.ops.DropFunction(number) }) }

// SetTraceScope names the ops that a graph's trace records next. A graph's scopes go within that of its call.
func (c core) SetTraceScope(trace int, scope string) {
	c.backend.Locked(func() { c.ops.TraceOf(trace).On().Scope = scope })
}

// SwapTimeline starts or ends the collecting of intervals, and returns those of the work so far.
func (c core) SwapTimeline(on bool) []stream.Interval {
	c.backend.Flush()
	for _, d := range c.backend.Streams {
		_ = d.Queue.Idle().Wait(nil)
	}
	return c.backend.Timeline.Swap(on)
}
