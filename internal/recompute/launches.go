// Package recompute lets a step run that does not fit. Programs are pure and random keys are their arguments, so what a
// forward pass has saved can be dropped, and computed again by a part of the same program.
//
// Values that pass from one forward launch to the next are its checkpoints, and stay. So whatever has been dropped is
// at most a launch or two away from values that have cells.
//
// Its choices follow from the launches alone, and never from timing. All of it needs the recording lock.
package recompute

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// These only bound the host's memory in a loop that never ends a step.
const mostLaunches, mostKernels = 1 << 12, 1 << 12

// Launch is one run of a program on values. It keeps none of them alive.
type Launch struct {
	Program         *program.Program
	Numbers         []byte
	Inputs, Outputs []*tape.Value
	// These have an item for each kernel.
	Sites []int32
	Calls []tape.Position
}

// Launches remembers those of one device's latest forward passes.
type Launches struct {
	memory *tape.Memory
	// all holds them in order. The first so many have been opened.
	all    []*forward
	opened int
	// places says of each output of those where it was made.
	places  map[*tape.Value]place
	kernels memo.Table[pruned]
	maker   program.Maker
	last    int
}

// forward is a launch that is remembered. A step that fits never looks at it again.
type forward struct {
	Launch
	number, step int
	// lastForward is the last call of the forward pass, as far as that had come.
	lastForward tape.Position

	// The rest is set when it is opened. values has one for each ID, or nil for those that never left the program.
	graph        program.Graph
	values       []*tape.Value
	isCheckpoint []bool
	candidates   []candidate
}

type place struct {
	*forward
	id program.ID
}

// pruned is a kernel for some outputs of another, with the places of the operands that it takes.
type pruned struct {
	*kernel.Kernel
	operands []int
}

func New(memory *tape.Memory) *Launches {
	return &Launches{memory: memory, places: map[*tape.Value]place{}, kernels: memo.New[pruned](mostKernels, nil)}
}

// IsEmpty reports whether there is surely nothing to drop.
func (all *Launches) IsEmpty() bool { return len(all.all) == 0 }

// Remember adds a launch of a forward pass, and keeps its lists.
func (all *Launches) Remember(l Launch, lastForward tape.Position, step int) {
	all.Forget(step)
	all.last++
	all.all = append(all.all, &forward{Launch: l, number: all.last, step: step, lastForward: lastForward})
}

// Forget drops the launches from before the last step, other than those whose values are to be computed again.
func (all *Launches) Forget(step int) {
	excess := len(all.all) - mostLaunches
	if len(all.all) == 0 || excess <= 0 && all.all[0].step >= step-1 {
		return
	}
	all.all = slices.DeleteFunc(all.all, func(f *forward) bool {
		if excess--; excess < 0 && f.step >= step-1 || slices.ContainsFunc(f.Outputs, (*tape.Value).IsDropped) {
			return false
		}
		if f.values != nil {
			all.opened--
			for _, v := range f.Outputs {
				delete(all.places, v)
			}
		}
		return true
	})
}

// open makes the graph of each new launch, and finds the checkpoints. It returns those launches.
func (all *Launches) open() (opened []*forward) {
	opened, all.opened = all.all[all.opened:], len(all.all)
	for _, f := range opened {
		var outputs []program.ID
		f.graph, outputs = f.Program.Graph(f.Numbers)
		f.values, f.isCheckpoint = make([]*tape.Value, len(f.graph.Types)), make([]bool, len(f.graph.Types))
		copy(f.values, f.Inputs)
		for i, id := range outputs {
			f.values[id], all.places[f.Outputs[i]] = f.Outputs[i], place{f, id}
		}
		f.Program.EachInputUse(func(input, position, _ int) {
			if f.Calls[position] <= f.lastForward {
				all.markCheckpoint(f.Inputs[input])
			}
		})
	}
	return opened
}

// markCheckpoint keeps a value that a later launch has taken. If it has died since, that keeps what it was made of.
func (all *Launches) markCheckpoint(v *tape.Value) {
	at, isKnown := all.places[v]
	if !isKnown || at.isCheckpoint[at.id] {
		return
	}
	if at.isCheckpoint[at.id] = true; v.Users() == 0 {
		for _, id := range all.trace(at.forward, []program.ID{at.id}, isAlive).sources {
			at.isCheckpoint[id] = true
		}
	}
}

func isAlive(v *tape.Value) bool { return v.Users() > 0 }

// path is the part of a launch that computes some of its values.
type path struct {
	// steps is in the order of the launch.
	steps []step
	// sources lists the values that it starts from.
	sources []program.ID
	work    int
	// isBlocked says that it would need a collective.
	isBlocked bool
}

// step is a node, cut down to the outputs that are needed.
type step struct {
	pruned
	node    int
	outputs []program.ID
}

// trace follows some values back, as far as the launch's inputs and those of its outputs that a function accepts.
func (all *Launches) trace(f *forward, wanted []program.ID, isSource func(*tape.Value) bool) (p path) {
	isNeeded, isSeen := make([]bool, len(f.values)), make([]bool, len(f.values))
	for _, id := range wanted {
		isNeeded[id], isSeen[id] = true, true
	}
	for i, n := range slices.Backward(f.graph.Nodes) {
		s, places := step{node: i}, []int(nil)
		for id := n.First; id < n.End(); id++ {
			if isNeeded[id] {
				s.outputs, places = append(s.outputs, id), append(places, int(id-n.First))
			}
		}
		if places == nil {
			continue
		}
		if n.Kernel.Collective != nil {
			return path{isBlocked: true}
		}
		s.pruned = all.prune(n.Kernel, places)
		p.steps, p.work = append(p.steps, s), p.work+s.Weight().Work
		for _, id := range hlo.Pick(n.Operands, s.operands) {
			switch v := f.values[id]; {
			case isSeen[id]:
			case int(id) < len(f.Inputs) || v != nil && isSource(v):
				p.sources = append(p.sources, id)
			default:
				isNeeded[id] = true
			}
			isSeen[id] = true
		}
	}
	slices.Reverse(p.steps)
	return p
}

func (all *Launches) prune(k *kernel.Kernel, outputs []int) pruned {
	key := slices.Clone(k.Key())
	for _, i := range outputs {
		key = binary.AppendUvarint(key, uint64(i))
	}
	p, isKnown := all.kernels.Get(key)
	if !isKnown {
		p.Kernel, p.operands = k.Only(outputs)
		all.kernels.Put(key, p)
	}
	return p
}
