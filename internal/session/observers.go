package session

import (
	"sync/atomic"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/plan"
)

// observers holds whatever is following the launches: collectors of programs, reports of explain(), and a plan's run.
type observers struct {
	core
	// These two are known by ids, since those of two threads may end in any order.
	collectors map[int]*plan.Collector
	reports    map[int]*explain.Report
	lastID     int
	run        *plan.Run
	compiles   *explain.Compiles
	// waited sums the nanoseconds of reported reads, with their compiles, and needs no lock.
	waited atomic.Int64
}

func newObservers(c core) *observers {
	o := &observers{core: c, collectors: map[int]*plan.Collector{}, reports: map[int]*explain.Report{}, compiles: explain.NewCompiles()}
	c.backend.Observe = o.observe
	return o
}

func (o *observers) observe(l *outcome.Launch, submitted device.Submitted) {
	for _, collector := range o.collectors {
		collector.Add(l)
	}
	if o.run != nil {
		o.run.Add(l)
	}
	if l.Parts != nil {
		if submitted.Compiles {
			o.report(explain.Event{Kind: explain.Compile, Site: int(l.Parts[0].Sites[0]), Cause: "the loop is steady, so its launches are merged"}, &submitted.Entry.CompileTime)
		}
		return
	}
	for _, report := range o.reports {
		report.AddLaunch(l, o.backend.Steps.Now())
	}
	if submitted.Compiles && len(o.reports) > 0 {
		site, cause := o.compiles.Cause(l)
		o.report(explain.Event{Kind: explain.Compile, Site: site, Cause: cause}, &submitted.Entry.CompileTime)
	}
	if warning := o.compiles.Add(l, submitted.Compiles, o.backend.Steps.Now()); warning != "" {
		o.backend.Warnings <- warning
	}
}

func (o *observers) report(event explain.Event, cost *explain.Cost) {
	for _, report := range o.reports {
		report.Add(event, cost)
	}
}

// observing adds an observer of the ops recorded from now on to one of the tables, and returns its id.
func observing[T any](o *observers, table map[int]*T) (id int) {
	o.backend.Flush()
	o.backend.Locked(func() {
		o.lastID++
		id = o.lastID
		table[id] = new(T)
	})
	return id
}

// BeginCollecting starts to collect the programs that are launched. Collectors nest.
func (o *observers) BeginCollecting() (id int) { return observing(o, o.collectors) }

func (o *observers) EndCollecting(id int, platform string) ([]plan.Program, error) {
	var collector *plan.Collector
	o.backend.Flush()
	o.backend.Locked(func() {
		collector = o.collectors[id]
		delete(o.collectors, id)
	})
	return collector.Programs(*o.machine, platform)
}

// BeginReport starts to collect compiles, reads and fallbacks. Reports nest.
func (o *observers) BeginReport() (id int) { return observing(o, o.reports) }

// Explanation is all that a report says.
type Explanation struct {
	Events  []explain.Event `json:"events"`
	Verdict explain.Verdict `json:"verdict"`
}

func (o *observers) EndReport(id int) (e Explanation) {
	// An event's cost is written when its build ends.
	for !o.AwaitBuilds() {
	}
	o.backend.Locked(func() {
		e = Explanation{o.reports[id].Events(), o.reports[id].Verdict(o.backend.Steps.Now())}
		delete(o.reports, id)
	})
	return e
}
