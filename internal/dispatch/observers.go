package dispatch

import (
	"sync/atomic"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/plan"
)

// observers holds whatever is following the launches: captures, reports of explain(), and a plan's run.
type observers struct {
	// These two are known by ids, since those of two threads may end in any order.
	collectors map[int]*plan.Collector
	reports    map[int]*explain.Report
	lastID     int
	run        *plan.Run
	history    *explain.History
	// waited sums the nanoseconds of reported reads, with their compiles, and needs no lock. A fallback's time
	// leaves out what that has grown by since waitedBefore, when the fallback began.
	waited       atomic.Int64
	waitedBefore int64
}

func newObservers() observers {
	return observers{collectors: map[int]*plan.Collector{}, reports: map[int]*explain.Report{}, history: explain.NewHistory()}
}

// observe shows them a launch in the given step. It may return a warning for the user.
func (o *observers) observe(event device.Launched, step int) (warning string) {
	for _, collector := range o.collectors {
		collector.Add(event.Launch)
	}
	if o.run != nil {
		o.run.Add(event.Launch)
	}
	if event.Compiles && len(o.reports) > 0 {
		site, cause := o.history.Cause(event.Launch)
		o.report(explain.Event{Kind: explain.Compile, Site: site, Cause: cause}, &event.Entry.CompileTime)
	}
	return o.history.Add(event.Launch, event.Compiles, step)
}

func (o *observers) report(event explain.Event, cost *explain.Cost) {
	for _, report := range o.reports {
		report.Add(event, cost)
	}
}

// observing adds an observer of the ops recorded from now on to one of the tables, and returns its id.
func observing[T any](e *Engine, table map[int]*T) (id int) {
	e.Flush()
	e.locked(func() {
		e.observers.lastID++
		id = e.observers.lastID
		table[id] = new(T)
	})
	return id
}

// BeginCapture starts to collect launches. Captures nest.
func (e *Engine) BeginCapture() (id int) { return observing(e, e.observers.collectors) }

func (e *Engine) EndCapture(id int) (collector *plan.Collector) {
	e.Flush()
	e.locked(func() {
		collector = e.observers.collectors[id]
		delete(e.observers.collectors, id)
	})
	return collector
}

// BeginReport starts to collect compiles, reads and fallbacks. Reports nest.
func (e *Engine) BeginReport() (id int) { return observing(e, e.observers.reports) }

func (e *Engine) EndReport(id int) (events []explain.Event) {
	// An event's cost is written when its build ends.
	for !e.AwaitBuilds() {
	}
	e.locked(func() {
		events = e.observers.reports[id].Events()
		delete(e.observers.reports, id)
	})
	return events
}
