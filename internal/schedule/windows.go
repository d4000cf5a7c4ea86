package schedule

import (
	"encoding/binary"
	"maps"
	"slices"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// A thread's launches are gathered into windows, each of which would run better as one program:
//
//   - Light launches, which cost more than their arithmetic.
//   - A collective with the work beside it. One that needs none of the matmuls before it, such as the gather for the next
//     layer, joins those. Any other joins the work that follows. XLA can then run the two side by side.
//
// Windows follow from the launches alone, so a steady loop has the same ones in each step. At first they are only counted. Once one
// has earned its compile, launches that begin as it does are held back, and merged if they end as it does too. Otherwise
// they run as they are, so a step that differs compiles nothing.

// These were measured on the CPU backend, with the narrow Llama and encoder of the benchmarks. Work is counted in bytes.
const (
	// launchWork is what could be read in the time of a launch.
	launchWork = 5 << 20
	// The least of compiles takes the time of this many launches.
	launchesPerCompile = 1000
	// Each instruction adds the time of this many. With more than optimisedWork for each, code is
	// optimised, which takes optimisingCost times as long.
	launchesPerInstruction, optimisedWork, optimisingCost = 5, 1 << 11, 8
	// These bound a window, and so the memory of its compile and the time for which it keeps the device waiting.
	mostLightInstructions, mostJoinedInstructions = 1 << 15, 1 << 13
)

// These are not tuned.
const (
	// A window with a collective is about a layer, and gains much. It is merged once it has come in this many steps.
	joiningSteps = 2
	// Heavy launches are gathered for this long after a collective, in case another comes.
	exchangingLaunches = 1 << 10
	// After this many windows in a row have been held in vain, those that begin as they do are not.
	mostMisses = 4
	// A window that the device has given up waiting for this many times in a row has to earn its place anew.
	mostDelays = 2
)

// Member is what a window must know of a launch.
type Member struct {
	Program         *program.Program
	Inputs, Outputs []*tape.Cell
	// Group is that of its collective, if it has one.
	Group int32
	// IsInDoubt says that a check of its calls may fail.
	IsInDoubt bool
}

// Window is the one that a thread is filling. The zero Window is empty.
type Window struct {
	Members []Member
	// IsHeld says that they begin a window which has earned its compile.
	IsHeld bool
	// paths holds a hash of the programs as far as each member.
	paths     []uint64
	weight    kernel.Weight
	group     int32
	isInDoubt bool
	// exchanging counts down from the last collective.
	exchanging int
}

// windows is what has been seen of them.
type windows struct {
	byHash memo.Fading[returns]
	// misses has an entry for each path of an earned window. That of a first member counts its misses.
	misses memo.Fading[int]
	wiring program.Wiring
	marks  int
}

// returns counts the steps that have had a window, up to step, and the work that merging would have saved.
type returns struct {
	steps, step, saved, delays int
	isEarned                   bool
}

func keyOf(hash uint64) []byte { return binary.LittleEndian.AppendUint64(nil, hash) }

// EndsBefore reports whether the window must be closed before it is given a member.
func (w *Window) EndsBefore(m *Member) bool {
	if len(w.Members) == 0 {
		return false
	}
	weight, first := m.Program.Weight(), w.Members[0].Program
	size := w.weight.Instructions + weight.Instructions
	switch {
	case !maps.Equal(m.Program.Options, first.Options):
		return true
	case m.Group != 0:
		// A check must have passed before the data behind it is sent.
		return w.isInDoubt || w.group != 0 && w.group != m.Group || w.weight.HasProducts && w.feeds(m)
	case w.exchanging > 0:
		// Each collective is to keep some matmuls beside it.
		return size > mostJoinedInstructions && w.weight.HasProducts && weight.HasProducts || size > mostLightInstructions
	}
	return size > mostLightInstructions || max(weight.Work, first.Weight().Work) > launchWork
}

// feeds reports whether a launch needs the result of any of the window's matmuls.
func (w *Window) feeds(m *Member) bool {
	follows := map[*tape.Cell]bool{}
	for _, member := range w.Members {
		inputs := make([]bool, len(member.Inputs))
		for i, cell := range member.Inputs {
			inputs[i] = follows[cell]
		}
		for i, does := range member.Program.FollowsProducts(inputs) {
			follows[member.Outputs[i]] = does
		}
	}
	return slices.ContainsFunc(m.Inputs, func(c *tape.Cell) bool { return follows[c] })
}

// Add gives the window a member, and reports whether it must then be closed.
func (w *Window) Add(m Member, h *History, step int) (isFull bool) {
	digest, path, wasHeld := m.Program.Digest(), uint64(0), w.IsHeld
	if len(w.Members) > 0 {
		path = w.paths[len(w.paths)-1]
	}
	path = kernel.Mix(path + binary.LittleEndian.Uint64(digest[:]) + uint64(len(m.Program.Donations)+len(m.Program.Pinned)<<20))
	if w.IsHeld = (wasHeld || len(w.Members) == 0) && h.windows.misses.Has(keyOf(path), step); wasHeld && !w.IsHeld {
		h.windows.miss(w.paths[0], step)
	}
	w.Members, w.paths, w.isInDoubt = append(w.Members, m), append(w.paths, path), w.isInDoubt || m.IsInDoubt
	if w.exchanging = max(w.exchanging-1, 0); m.Group != 0 {
		w.group, w.exchanging, isFull = m.Group, exchangingLaunches, w.weight.HasProducts
	}
	w.weight.Add(m.Program.Weight())
	return isFull
}

// Merged is a window as one program, with the cells that it takes and fills.
type Merged struct {
	Program         *program.Program
	Inputs, Outputs []*tape.Cell
}

// Close empties the window, and notes it. It returns the merged program, if the members were held for that.
// wasKept is false if the device has not waited for them.
func (w *Window) Close(h *History, step int, wasKept bool) (merged *Merged) {
	defer func() {
		clear(w.Members)
		*w = Window{Members: w.Members[:0], paths: w.paths[:0], exchanging: w.exchanging}
	}()
	all, r := &h.windows, &returns{}
	if len(w.Members) > 1 {
		r, _ = all.byHash.At(keyOf(w.wire(all, nil)), step)
	}
	switch {
	case r.isEarned && w.IsHeld && wasKept:
		merged, r.delays = &Merged{}, 0
		w.wire(all, merged)
		programs := make([]*program.Program, len(w.Members))
		for i := range programs {
			programs[i] = w.Members[i].Program
		}
		merged.Program = program.Merge(programs, all.wiring)
	case r.isEarned && w.IsHeld:
		// To hold it has kept the device idle, and perhaps another rank.
		if r.delays++; r.delays == mostDelays {
			*r = returns{steps: -exchangingLaunches}
			all.misses.Remove(keyOf(w.paths[0]))
		}
	case w.IsHeld:
		all.miss(w.paths[0], step)
	}
	if r.isEarned = r.isEarned || len(w.Members) > 1 && len(all.wiring.Outputs) > 0 && w.earns(r, step, h.MergesEarly); r.isEarned {
		for _, path := range w.paths {
			misses, _ := all.misses.At(keyOf(path), step)
			*misses = 0
		}
	}
	return merged
}

func (all *windows) miss(first uint64, step int) {
	misses, _ := all.misses.At(keyOf(first), step)
	if *misses++; *misses >= mostMisses {
		all.misses.Remove(keyOf(first))
	}
}

// earns notes a return of the window. A light one has earned its compile once its launches have cost as much.
func (w *Window) earns(r *returns, step int, isEarly bool) bool {
	if step > r.step {
		r.steps, r.step = r.steps+1, step
	}
	if w.group != 0 || isEarly && (len(w.Members)-1)*launchWork > w.weight.Work {
		return r.steps >= joiningSteps
	}
	// At worst all of its work comes after Python has ended the window, where it could have run meanwhile.
	r.saved += max((len(w.Members)-1)*launchWork-w.weight.Work, 0)
	cost := (launchesPerCompile + w.weight.Instructions*launchesPerInstruction) * launchWork
	isLarge := func(k *kernel.Kernel) bool { return k.IsLarge }
	if w.weight.Work > w.weight.Instructions*optimisedWork || r.saved >= cost && slices.ContainsFunc(w.Members, func(m Member) bool { return slices.ContainsFunc(m.Program.Kernels, isLarge) }) {
		cost *= optimisingCost
	}
	return r.saved >= cost && r.steps > 0
}

// wire finds how the members pass their cells, and returns a hash of that and of their programs. It lists the cells in merged, unless that is nil.
func (w *Window) wire(all *windows, merged *Merged) (hash uint64) {
	all.marks++
	wiring, inputs, made := &all.wiring, int32(0), int32(0)
	wiring.Operands, wiring.Outputs, hash = wiring.Operands[:0], wiring.Outputs[:0], w.paths[len(w.paths)-1]
	for _, m := range w.Members {
		for _, c := range m.Inputs {
			if c.Mark.Window != all.marks {
				inputs++
				if c.Mark = (tape.Mark{Window: all.marks, Number: -inputs}); merged != nil {
					merged.Inputs = append(merged.Inputs, c)
				}
			}
			c.Mark.Uses++
			wiring.Operands, hash = append(wiring.Operands, c.Mark.Number), hash*31+uint64(c.Mark.Number)
		}
		for _, d := range m.Program.Donations {
			m.Inputs[d.Input].Mark.IsDonated = true
		}
		for _, c := range m.Outputs {
			made++
			c.Mark = tape.Mark{Window: all.marks, Number: made}
		}
	}
	for _, m := range w.Members {
		for _, c := range m.Outputs {
			if !c.Mark.IsDonated && (!c.IsVacated || c.Uses > c.Mark.Uses) {
				if wiring.Outputs, hash = append(wiring.Outputs, c.Mark.Number), hash*31+uint64(c.Mark.Number); merged != nil {
					merged.Outputs = append(merged.Outputs, c)
				}
			}
		}
	}
	return hash
}
