package plan

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/graph"
)

// A loop has this many steps to settle. A program that is new after them counts as a recompile.
const settlingSteps = 3

// Run follows the launches of a script, step by step. It needs the recording lock until it is compiled.
type Run struct {
	Collector
	history  *explain.History
	launches []launched
	steps    []step
	// parameters is the bytes that NoteRoles last found.
	parameters int
}

type launched struct {
	*collected
	// clock dates the launch as graph.Cell.Born does.
	clock, otherBytes int
}

// step is the launches up to end, with the memory that had a known role by then.
type step struct {
	end              int
	gradients, state []Block
}

// Block is the memory of one tensor.
type Block struct{ Born, Bytes int }

// TensorRoles lists the tensors that have a known role.
type TensorRoles struct{ Parameters, Gradients, State []Block }

func NewRun() *Run { return &Run{history: explain.NewHistory()} }

// Add notes a launch.
func (r *Run) Add(launch *graph.Launch, clock int) {
	p := r.Collector.Add(launch)
	if p.launches == 1 {
		p.firstStep, p.sites = len(r.steps), commonest(launch.Sites)
		p.site, p.cause = r.history.Cause(launch)
		r.history.Add(launch, true, 0)
	}
	r.launches = append(r.launches, launched{p, clock, launch.OtherBytes})
}

// commonest returns the few lines that most of a program's ops came from.
func commonest(sites []int32) []int {
	counts := map[int]int{}
	for _, site := range sites {
		counts[int(site)]++
	}
	delete(counts, 0)
	sorted := slices.SortedFunc(maps.Keys(counts), func(a, b int) int { return cmp.Or(counts[b]-counts[a], a-b) })
	return sorted[:min(len(sorted), 2)]
}

// NoteRoles notes the roles of tensors. At the end of an optimizer step, it ends the run's step too.
func (r *Run) NoteRoles(roles TensorRoles, endsStep bool) {
	// Within a step, sharded parameters may have been gathered.
	if endsStep || len(r.steps) == 0 {
		r.parameters = bytesBy(roles.Parameters, math.MaxInt)
	}
	if endsStep {
		r.steps = append(r.steps, step{len(r.launches), roles.Gradients, roles.State})
	}
}

// bytesBy returns the memory of the blocks that had been filled by a launch.
func bytesBy(blocks []Block, clock int) (bytes int) {
	for _, block := range blocks {
		if block.Born <= clock {
			bytes += block.Bytes
		}
	}
	return bytes
}

// Split divides the memory at one launch by what it holds.
type Split struct {
	Parameters int `json:"parameters"`
	Gradients  int `json:"gradients"`
	State      int `json:"optimizer_state"`
	Rest       int `json:"rest"`
}

func (s Split) Total() int { return s.Parameters + s.Gradients + s.State + s.Rest }

func (r *Run) split(index, total int) (s Split) {
	take := func(bytes int) int {
		bytes = min(bytes, total)
		total -= bytes
		return bytes
	}
	clock := r.launches[index].clock
	at, _ := slices.BinarySearchFunc(r.steps, index+1, func(s step, end int) int { return s.end - end })
	if at > 0 {
		s.State = bytesBy(r.steps[at-1].state, clock)
	}
	if at < len(r.steps) {
		s.State, s.Gradients = max(s.State, bytesBy(r.steps[at].state, clock)), bytesBy(r.steps[at].gradients, clock)
	}
	s.Parameters, s.State, s.Gradients = take(r.parameters), take(s.State), take(s.Gradients)
	s.Rest = total
	return s
}

// lastStep returns the bounds of the last whole step's launches, or of all if there was no step.
func (r *Run) lastStep() (begin, end int) {
	switch count := len(r.steps); count {
	case 0:
		return 0, len(r.launches)
	case 1:
		return 0, r.steps[0].end
	default:
		return r.steps[count-2].end, r.steps[count-1].end
	}
}
