package dispatch

import (
	"slices"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/plan"
)

// observe shows a launch to the open captures and reports.
func (e *Engine) observe(event device.Launched) {
	for _, collector := range e.collectors {
		collector.Add(event.Launch)
	}
	if e.run != nil {
		e.run.Add(event.Launch, event.Clock)
	}
	if event.Compiles && len(e.reports) > 0 {
		site, cause := e.history.Cause(event.Launch)
		e.report(explain.Event{Kind: explain.Compile, Site: site, Cause: cause}, &event.Entry.CompileTime)
	}
	if warning := e.history.Add(event.Launch, event.Compiles, e.runtime.Shaper.Step()); warning != "" {
		e.runtime.Warnings <- warning
	}
}

func (e *Engine) report(event explain.Event, cost *explain.Cost) {
	for _, report := range e.reports {
		report.Add(event, cost)
	}
}

// BeginCapture starts to collect the launches of the ops recorded from now on. Captures nest.
func (e *Engine) BeginCapture() {
	e.Flush()
	e.locked(func() { e.collectors = append(e.collectors, &plan.Collector{}) })
}

// EndCapture ends the innermost capture.
func (e *Engine) EndCapture() (collector *plan.Collector) {
	e.Flush()
	e.locked(func() { e.collectors, collector = popped(e.collectors) })
	return collector
}

// BeginReport starts to collect the compiles, reads and fallbacks of the ops recorded from now on.
func (e *Engine) BeginReport() {
	e.Flush()
	e.locked(func() { e.reports = append(e.reports, &explain.Report{}) })
}

// EndReport ends the innermost report.
func (e *Engine) EndReport() (events []explain.Event) {
	// An event's cost is written when its build ends.
	for !e.AwaitBuilds() {
	}
	e.locked(func() {
		var report *explain.Report
		e.reports, report = popped(e.reports)
		events = report.Events()
	})
	return events
}

func popped[T any](stack []T) (rest []T, top T) {
	last := len(stack) - 1
	top = stack[last]
	return slices.Delete(stack, last, last+1), top
}
