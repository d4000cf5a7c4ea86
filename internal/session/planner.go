package session

import (
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/wire"
)

// planner weighs programs for TPUs that are not there. Only the thread that asks for a plan uses it.
type planner struct {
	core
	observers *observers
	// report is the id of the report that follows the script.
	report int
	// pending is nil unless a plan is being made.
	pending *planning
}

// planning is a run that has ended, while its programs are weighed in the background.
type planning struct {
	plan.Progress
	done    chan struct{}
	reports []*plan.Report
	err     error
}

// PlanStatus says how far a plan has come. Reports is set once, when it is done.
type PlanStatus struct {
	Done    int            `json:"done"`
	Total   int            `json:"total"`
	Reports []*plan.Report `json:"reports"`
}

// BeginPlan starts to follow a script.
func (p *planner) BeginPlan() {
	p.report = p.observers.BeginReport()
	p.backend.Locked(func() {
		p.observers.run = plan.NewRun()
		p.observers.run.Recomputes = p.backend.Recomputes
		for _, d := range p.backend.Streams {
			d.Dry.KeepsIntegers = true
			p.observers.run.Watch(d.On())
		}
	})
}

// noteRoles takes the lists of a request: parameters, gradients and optimizer state. It needs the lock.
func (p *planner) noteRoles(d *stream.Stream, endsStep bool, words *wire.Decoder) {
	if p.observers.run == nil {
		return
	}
	d.FlushAll()
	var lists [3][]*tape.Cell
	for i, list := range words.Args() {
		for _, item := range list.Items {
			if value := item.View.Storage.Value(); value != nil && value.Cell != nil {
				lists[i] = append(lists[i], value.Cell)
			}
		}
	}
	p.observers.run.NoteRoles(plan.TensorRoles{Parameters: lists[0], Gradients: lists[1], State: lists[2]}, endsStep)
}

// EndPlan starts to weigh the script's programs for each slice of a request that this run answers for.
func (p *planner) EndPlan(request plan.Request, script plan.Script) {
	p.backend.Flush()
	var run *plan.Run
	events := p.observers.EndReport(p.report).Events
	p.backend.Locked(func() {
		run, p.observers.run = p.observers.run, nil
		for _, d := range p.backend.Streams {
			d.Memory.Watch = nil
		}
	})
	pending := &planning{done: make(chan struct{})}
	p.pending = pending
	go func() {
		defer close(pending.done)
		pending.reports, pending.err = run.Reports(*p.machine, request, script, events, &pending.Progress)
	}()
}

// PollPlan does not wait, so that Python can show progress and answer Ctrl-C.
func (p *planner) PollPlan() (status PlanStatus, err error) {
	status.Done, status.Total = int(p.pending.Done.Load()), int(p.pending.Total.Load())
	if device.Signal(p.pending.done).IsPassed() {
		status.Reports, err, p.pending = p.pending.reports, p.pending.err, nil
	}
	return status, err
}

// CompileFor compiles a collected program for a TPU topology.
func (p *planner) CompileFor(topology string, collected plan.Program) (plan.Cost, error) {
	return plan.NewEstimator(*p.machine).Compile(topology, collected)
}

// Estimate says what the launches of collected programs would cost on a TPU.
func (p *planner) Estimate(topology string, collected []plan.Program) (plan.Estimate, error) {
	return plan.NewEstimator(*p.machine).Estimate(topology, collected)
}
