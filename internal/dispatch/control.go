package dispatch

import (
	"errors"
	"slices"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/plan"
)

// Description says what "tpu" stands for in this process.
type Description struct {
	Platform string       `json:"platform"`
	Devices  []Properties `json:"devices"`
}

// Properties describe one device. TotalMemory is zero if the plugin does not know it.
type Properties struct {
	Name        string `json:"name"`
	TotalMemory int    `json:"total_memory"`
}

func (e *Engine) Describe() Description {
	description := Description{Platform: e.runtime.Platform}
	for _, d := range e.runtime.Devices {
		properties := Properties{Name: d.Hardware.Kind}
		if limit, known := d.Hardware.MemoryLimit(); known {
			properties.TotalMemory = limit
		}
		description.Devices = append(description.Devices, properties)
	}
	return description
}

func (e *Engine) Stats() (stats device.Stats) {
	e.locked(func() { stats = e.runtime.Counters.Stats() })
	return stats
}

func (e *Engine) ResetStats() { e.locked(e.runtime.Counters.Reset) }

// Flush launches the pending work of every device, and does not wait for it.
func (e *Engine) Flush() {
	for _, d := range e.runtime.Devices {
		e.locked(d.Flush)
	}
}

// SwapPrecision sets the precision of the products recorded from now on, and returns the last one.
func (e *Engine) SwapPrecision(precision hlo.Precision) (last hlo.Precision) {
	e.locked(func() { last, e.precision = e.precision, min(precision, hlo.Highest) })
	return last
}

// BeginCapture starts to collect the programs of the ops recorded from now on. Captures nest.
func (e *Engine) BeginCapture() {
	e.Flush()
	e.locked(func() { e.collectors = append(e.collectors, &plan.Collector{}) })
}

// EndCapture ends the innermost capture, and returns its programs.
func (e *Engine) EndCapture() ([]plan.Program, error) {
	e.Flush()
	var collector *plan.Collector
	e.locked(func() {
		last := len(e.collectors) - 1
		collector = e.collectors[last]
		e.collectors = slices.Delete(e.collectors, last, last+1)
	})
	return collector.Programs()
}

// CompileFor compiles a captured module for a TPU topology.
func (e *Engine) CompileFor(topology, module string) (plan.Memory, error) {
	return plan.Compile(e.host, topology, module)
}

// Stop drops the work that has not begun and waits for the rest, since a plugin crashes if the
// process exits under it. It returns the failures that nobody has read.
func (e *Engine) Stop() (unread error) {
	e.runtime.Stop()
	for _, d := range e.runtime.Devices {
		_ = d.Idle().Wait(func() bool { return false })
		unread = errors.Join(unread, d.TakeError())
	}
	return unread
}
