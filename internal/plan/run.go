package plan

import (
	"maps"
	"slices"

	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/tape"
)

// A loop has this many steps to settle. A program that is new after them counts as a recompile.
const settlingSteps = 3

// Run follows the launches of a script, step by step. It needs the recording lock until it has ended.
type Run struct {
	Collector
	ledger
	// Recomputes says that a step which does not fit would drop what it has saved.
	Recomputes bool
	compiles   *explain.Compiles
	launches   []launched
	// stepEnds holds the number of launches by the end of each optimizer step.
	stepEnds []int
	// recent holds the moment of each launch that may yet be merged.
	recent map[*outcome.Launch]int
}

type launched struct {
	*collected
	device int
	// sites has one for each kernel. Equal layers may be launched from different lines.
	sites []int32
	// merged is set for a part of that launch.
	merged *launched
}

// TensorRoles lists the tensors that have a known role.
type TensorRoles struct{ Parameters, Gradients, State []*tape.Cell }

func NewRun() *Run {
	return &Run{compiles: explain.NewCompiles(), recent: map[*outcome.Launch]int{}, ledger: ledger{holding: map[*tape.Cell]*block{}}}
}

// Add notes a launch.
func (r *Run) Add(launch *outcome.Launch) {
	if launch.Parts != nil {
		r.addMerged(launch)
		return
	}
	known := r.Len()
	p := r.Collector.Add(launch)
	if r.Len() > known {
		p.firstStep = len(r.stepEnds)
		p.site, p.cause = r.compiles.Cause(launch)
		r.compiles.Add(launch, true, 0)
	}
	// A long run shares one list among its launches.
	if !slices.Equal(p.sites, launch.Sites) {
		p.sites = launch.Sites
	}
	if len(r.recent) == mostRecent {
		maps.DeleteFunc(r.recent, func(_ *outcome.Launch, moment int) bool { return moment < len(r.launches)-mostRecent/2 })
	}
	r.recent[launch] = len(r.launches)
	r.launches = append(r.launches, launched{collected: p, device: r.note(launch), sites: p.sites})
}

// NoteRoles notes the roles of tensors. At the end of an optimizer step, it ends the run's step too.
func (r *Run) NoteRoles(roles TensorRoles, endsStep bool) {
	// Within a step, sharded parameters may have been gathered.
	if endsStep || len(r.stepEnds) == 0 {
		r.assign(roles.Parameters, parameter)
		r.assign(roles.Gradients, gradient)
		r.assign(roles.State, optimizerState)
	}
	if endsStep {
		r.stepEnds = append(r.stepEnds, len(r.launches))
	}
}

// lastStep returns the bounds of the last whole step's launches, or of all if there was no step.
func (r *Run) lastStep() (begin, end int) {
	switch count := len(r.stepEnds); count {
	case 0:
		return 0, len(r.launches)
	case 1:
		return 0, r.stepEnds[0]
	default:
		return r.stepEnds[count-2], r.stepEnds[count-1]
	}
}
