package dispatch

import (
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/plan"
)

// planner weighs programs for TPUs that are not there. Only the thread that asks for a plan uses it.
type planner struct {
	machine host.Host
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
func (e *Engine) BeginPlan() {
	e.planner.report = e.BeginReport()
	e.locked(func() {
		e.observers.run, e.runtime.KeepsIntegers = plan.NewRun(), true
		for _, d := range e.runtime.Devices {
			e.observers.run.Watch(&d.Recorder)
		}
	})
}

// noteRoles takes the lists of a request: parameters, gradients and optimizer state. It needs the lock.
func (e *Engine) noteRoles(d *device.Device, endsStep bool, words *decoder) {
	if e.observers.run == nil {
		return
	}
	d.FlushAll()
	var lists [3][]*graph.Cell
	for i, list := range words.args() {
		for _, item := range list.Items {
			if value := item.View.Storage.Value(); value != nil && value.Cell() != nil {
				lists[i] = append(lists[i], value.Cell())
			}
		}
	}
	e.observers.run.NoteRoles(plan.TensorRoles{Parameters: lists[0], Gradients: lists[1], State: lists[2]}, endsStep)
}

// EndPlan starts to weigh the script's programs for each slice of a request that this run answers for.
func (e *Engine) EndPlan(request plan.Request, script plan.Script) {
	e.Flush()
	var run *plan.Run
	events := e.EndReport(e.planner.report)
	e.locked(func() {
		run, e.observers.run = e.observers.run, nil
		for _, d := range e.runtime.Devices {
			d.Memory.Watch = nil
		}
	})
	p := &planning{done: make(chan struct{})}
	e.planner.pending = p
	go func() {
		defer close(p.done)
		p.reports, p.err = run.Reports(e.planner.machine, request, script, events, &p.Progress)
	}()
}

// PollPlan does not wait, so that Python can show progress and answer Ctrl-C.
func (e *Engine) PollPlan() (status PlanStatus, err error) {
	p := e.planner.pending
	status.Done, status.Total = int(p.Done.Load()), int(p.Total.Load())
	if device.Fence(p.done).IsPassed() {
		status.Reports, err, e.planner.pending = p.reports, p.err, nil
	}
	return status, err
}
