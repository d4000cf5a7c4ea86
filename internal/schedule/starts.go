package schedule

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/program"
)

// The start of a slice is a run-time number, so that a loop over rows is one program. But most starts never change,
// as where a tensor is split in halves, and a TPU's compiler does much better with a constant. So a target may
// have each start pinned to its first value, until the program returns with another.

// Each change costs a compile. After this many, none of a program's starts is pinned. No chip has been timed for it.
const mostRepinnings = 2

// Starts follows the starts in the launches of one program.
type Starts struct {
	isBegun bool
	// steady holds those that have had one value so far. Programs share it, so it is never changed in place.
	steady  []program.Start
	changes int
}

// Note takes a launch into account.
func (s *Starts) Note(p *program.Program, numbers []byte) {
	valueAt := func(word int) int { return int(int32(binary.LittleEndian.Uint32(numbers[4*word:]))) }
	hasChanged := func(known program.Start) bool { return valueAt(known.Word) != known.Value }
	switch {
	// The ranks of a collective must all have the same program, and each may take its own slice.
	case p.Devices() != nil:
	case !s.isBegun:
		s.isBegun = true
		_, words := p.Words()
		for _, word := range words {
			s.steady = append(s.steady, program.Start{Word: word, Value: valueAt(word)})
		}
	case slices.ContainsFunc(s.steady, hasChanged):
		s.steady, s.changes = slices.DeleteFunc(slices.Clone(s.steady), hasChanged), s.changes+1
		if s.changes > mostRepinnings {
			s.steady = nil
		}
	}
}

// Pinned returns the program with the starts that have not changed as constants.
func (s *Starts) Pinned(p program.Program) *program.Program {
	p.Pinned = s.steady
	return &p
}

func (p *planner) pinStarts() {
	if !p.PinsStarts || p.IsDeterministic {
		return
	}
	for i := range p.Launches {
		l := &p.Launches[i]
		l.Program = p.history.Pin(l.Program, l.Numbers, p.stepOf(l))
	}
}

// Pin notes a launch's starts, and returns its program with those that have never changed as constants.
func (h *History) Pin(p *program.Program, numbers []byte, step int) *program.Program {
	key := p.Digest()
	s, _ := h.starts.At(key[:], step)
	s.Note(p, numbers)
	return s.Pinned(*p)
}
