package dispatch

import (
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/tpus"
)

// planner compiles programs for TPUs that are not there. Only the thread that asks for a plan uses it.
type planner struct {
	machine host.Host
	// pending is nil unless a plan is being compiled.
	pending *planning
}

// planning is a run that has ended, while its programs are compiled in the background.
type planning struct {
	plan.Progress
	report chan *plan.Report
}

// PlanStatus says how far a plan has come. Report is set once, when it is done.
type PlanStatus struct {
	Done   int          `json:"done"`
	Total  int          `json:"total"`
	Report *plan.Report `json:"report"`
	Passes bool         `json:"passes"`
	Text   string       `json:"text"`
	HTML   string       `json:"html"`
}

// BeginPlan starts to follow a script.
func (e *Engine) BeginPlan() {
	e.BeginReport()
	e.locked(func() { e.observers.run = plan.NewRun() })
}

// noteRoles takes the lists of a request: parameters, gradients and optimizer state. It needs the lock.
func (e *Engine) noteRoles(d *device.Device, endsStep bool, words *decoder) {
	if e.observers.run == nil {
		return
	}
	d.Flush()
	seen := map[*graph.Cell]bool{}
	var lists [3][]plan.Block
	for i, list := range words.args() {
		for _, item := range list.Items {
			if value := item.View.Storage.Value(); value != nil && value.Cell() != nil && !seen[value.Cell()] {
				seen[value.Cell()] = true
				lists[i] = append(lists[i], plan.Block{Born: value.Cell().Born, Bytes: value.Cell().Type.Bytes()})
			}
		}
	}
	e.observers.run.NoteRoles(plan.TensorRoles{Parameters: lists[0], Gradients: lists[1], State: lists[2]}, endsStep)
}

// EndPlan starts to compile the script's programs for a TPU.
func (e *Engine) EndPlan(slice tpus.Slice, script plan.Script) {
	e.Flush()
	var run *plan.Run
	events := e.EndReport()
	e.locked(func() { run, e.observers.run = e.observers.run, nil })
	p := &planning{report: make(chan *plan.Report, 1)}
	p.Total, e.planner.pending = run.Len(), p
	go func() { p.report <- run.Report(e.planner.machine, slice, script, events, &p.Progress) }()
}

// PollPlan does not wait, so that Python can show progress and answer Ctrl-C.
func (e *Engine) PollPlan() (status PlanStatus, err error) {
	status.Done, status.Total = int(e.planner.pending.Done.Load()), e.planner.pending.Total
	select {
	case status.Report = <-e.planner.pending.report:
		status.Text, status.Passes = status.Report.Text(), status.Report.Passes()
		status.HTML, err = status.Report.HTML()
		e.planner.pending = nil
	default:
	}
	return status, err
}
