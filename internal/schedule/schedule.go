// Package schedule decides what becomes of pending work: what is dead, where to cut, what to pad and what to donate.
//
// Plan is the one function that does so. It changes neither the tape nor the device, and what it returns follows from
// its arguments alone. It runs a table of passes. Eager work, compiled graphs, captures and recovery from lack of
// memory differ only in their Policy.
package schedule

import (
	"fmt"
	"slices"
	"strings"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule/padding"
	"torchtpu-go/internal/tape"
)

// Cut says how much of the work a schedule takes, and how it divides that into programs.
type Cut uint8

const (
	// Next takes the first program's worth of eager ops, and counts on more to come.
	Next Cut = 1 << iota
	// Last is Next for when no more will come.
	Last
	// Links takes the call of a chain, and makes a program of each of its layers.
	Links
	// Layers takes a trace or a capture, and divides it into the links of a chain.
	Layers
	// Whole takes the first Policy.Count nodes as one program: a decomposition, or a piece of a launch that has failed.
	Whole

	eager    = Next | Last
	launched = eager | Links
	every    = launched | Layers | Whole
)

// Policy holds the choices that a schedule follows.
type Policy struct {
	Cut   Cut
	Count int
	// Padding says when to pad.
	Padding padding.Mode
	// IsDeterministic keeps the history from changing any program.
	IsDeterministic bool
	// PinsStarts is the target's.
	PinsStarts bool
	// IsOneCall says that the work happens whole or not at all.
	IsOneCall bool
	// Room, unless it is zero, is the most bytes that a program should keep for later, or need computed again.
	Room int
	// Options are the user's, for XLA.
	Options map[string]string

	// The rest is for Layers. Kinds holds the kind of each op by its name.
	Kinds map[string]tape.OpKind
	// IsDynamic says that sizes may change. The cuts then do not depend on them, so that all sizes can share padded programs.
	IsDynamic bool
	IsCapture bool
}

// Schedule is what is to be launched.
type Schedule struct {
	// Count is the number of nodes that it takes from the start of the work.
	Count int
	// Dead lists the nodes that nothing needs. Some may lie beyond Count.
	Dead     []int
	Launches []Launch
	// Repeat is for the thread's next Work.
	Repeat []uint64
	// Layers lists the first node of each, if the work was cut into layers.
	Layers []int
	// Err is an error of ours that came up on the way. The launches are right all the same.
	Err error
	// lastUse holds for each value the last launch that needs it, which is beyond all of them if it outlasts the schedule.
	// It lasts until the history is next used.
	lastUse []int32
}

// Launch is one run of a program.
type Launch struct {
	program.Part
	// Exact is the program before any padding, and Note explains the padding to a user.
	Exact *program.Program
	Note  string
	// Undivided is set for an op of irregular work, and holds all the ops that were cut with it.
	Undivided *program.Part
	// Numbers is the argument that follows the inputs.
	Numbers []byte
	// Overwritten lists the values that do not leave the program, but that their storages get back if a later call fails.
	Overwritten []program.ID
	sizes       []int
}

// pass is one step from work to a schedule, and the cuts that it is part of.
type pass struct {
	name string
	in   Cut
	run  func(*planner)
}

var passes = []pass{
	{"cut around repeats", eager, (*planner).cutAroundRepeats},
	{"take all", Links | Layers | Whole, (*planner).takeAll},
	{"drop dead work", every, (*planner).dropDead},
	{"cut into layers", Layers, (*planner).cutIntoLayers},
	{"cut at links", Links, (*planner).cutAtLinks},
	{"regroup lists", eager, (*planner).regroupLists},
	{"cut at collectives", launched | Layers, (*planner).cutAtCollectives},
	{"cut before partial writes", launched, (*planner).cutBeforePartialWrites},
	{"cut to fit", launched, (*planner).cutToFit},
	{"make programs", every, (*planner).makePrograms},
	{"pad", launched, (*planner).pad},
	{"pack numbers", launched | Whole, (*planner).packNumbers},
	{"pin starts", launched, (*planner).pinStarts},
	{"donate", launched, (*planner).donate},
}

// planner is a schedule on its way through the passes.
type planner struct {
	Schedule
	*tape.Work
	Policy
	history *History
	// isLive says of each node whether anything needs it.
	isLive []bool
	// parts holds the live nodes that are taken, in the order in which they run. Each part becomes a program.
	parts [][]int
}

// tables holds what the passes note of each value and node. It is reused, since a loop plans for every few dozen ops.
type tables struct {
	isNeeded, isLive, isOverwritten, isStored []bool
	lastUse, places                           []int32
	stored                                    []*hlo.Type
	request                                   padding.Request
}

// zeroed returns a table with count zeros.
func zeroed[T any](table *[]T, count int) []T {
	*table = slices.Grow((*table)[:0], count)[:count]
	clear(*table)
	return *table
}

// Plan computes the schedule for some work, and notes in the history what it has seen. Only a policy
// that pads or pins needs a history.
func Plan(work *tape.Work, history *History, policy Policy) Schedule {
	if history == nil {
		history = &History{}
	}
	p := &planner{Work: work, Policy: policy, history: history}
	for _, pass := range passes {
		if pass.in&policy.Cut != 0 {
			pass.run(p)
		}
	}
	return p.Schedule
}

// Outlasts reports whether a value is still needed after the schedule.
func (s *Schedule) Outlasts(id program.ID) bool { return s.lastUse[id] == forever }

// String gives a line to each launch. A star marks an input that is donated.
func (s Schedule) String() string {
	var text strings.Builder
	for _, l := range s.Launches {
		if l.IsIdle() {
			continue
		}
		inputs, donated := make([]string, len(l.Inputs)), l.Program.Donated()
		for i, id := range l.Inputs {
			inputs[i] = fmt.Sprint(id)
			if _, isDonated := donated[i]; isDonated {
				inputs[i] += "*"
			}
		}
		fmt.Fprintf(&text, "%v = {%s}%v", l.Outputs, strings.Join(l.Program.Ops(), " "), inputs)
		if l.Note != "" {
			fmt.Fprintf(&text, ": %s", l.Note)
		}
		text.WriteByte('\n')
	}
	return text.String()
}
