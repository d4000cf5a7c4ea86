package graph

import (
	"encoding/binary"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
)

// The start of a slice is a run-time number, so that a loop over rows is one program. But most starts never change,
// as where a tensor is split in halves, and a TPU's compiler does much better with a constant. So a target may
// have each start pinned to its first value, until the program returns with another.

const (
	// Each change costs a compile. After this many, none of a program's starts is pinned.
	mostRepinnings   = 2
	maxStartPrograms = 1 << 12
)

// start is the word of a launch's numbers that holds a start, and its value.
type start struct{ word, value int }

// Starts follows the starts in the launches of one program.
type Starts struct {
	isBegun bool
	// steady holds those that have had one value so far. Programs share it, so it is never changed in place.
	steady  []start
	changes int
}

// Note takes a launch into account.
func (s *Starts) Note(l *Launch) {
	valueAt := func(word int) int { return int(int32(binary.LittleEndian.Uint32(l.Numbers[4*word:]))) }
	hasChanged := func(known start) bool { return valueAt(known.word) != known.value }
	switch {
	// The ranks of a collective must all have the same program, and each may take its own slice.
	case l.Collective != nil:
	case !s.isBegun:
		s.isBegun = true
		for _, word := range l.Program.wordsOfStarts() {
			s.steady = append(s.steady, start{word, valueAt(word)})
		}
	case slices.ContainsFunc(s.steady, hasChanged):
		s.steady, s.changes = slices.DeleteFunc(slices.Clone(s.steady), hasChanged), s.changes+1
		if s.changes > mostRepinnings {
			s.steady = nil
		}
	}
}

// Pinned returns the program with the starts that have not changed as constants.
func (s *Starts) Pinned(p *Program) *Program {
	pinned := *p
	pinned.pinned = s.steady
	return &pinned
}

// wordsOfStarts returns the places of the views' Int32 numbers among the words of a launch.
func (p *Program) wordsOfStarts() (words []int) {
	word := p.variables
	for _, kernel := range p.Kernels {
		for i, role := range kernel.Roles {
			if role == Number && kernel.Name == viewName && kernel.Params[i].DType == hlo.Int32 {
				words = append(words, word)
			}
			if role == Number || role == RandomKey {
				word += kernel.Params[i].Bytes() / 4
			}
		}
	}
	return words
}

// StartTable follows the starts of every program. It needs the recording lock.
type StartTable struct {
	programs memo.Table[*Starts]
}

func NewStartTable() *StartTable { return &StartTable{memo.New[*Starts](maxStartPrograms, nil)} }

// Pin gives a launch the program with its steady starts pinned.
func (t *StartTable) Pin(l *Launch) {
	key := l.Program.Digest()
	s, known := t.programs.Get(key[:])
	if !known {
		s = &Starts{}
		t.programs.Put(key[:], s)
	}
	s.Note(l)
	if l.Collective == nil {
		l.Program = s.Pinned(l.Program)
	}
}
