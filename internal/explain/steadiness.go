package explain

import (
	"cmp"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/outcome"
)

// A loop is steady once its steps bring no new programs. The first half of a block's steps shows what they bring, which covers
// steps that alternate, and the second half is held against that. The last step is left out, since the block's end cuts it short.

// With fewer steps, the verdict would rest on a single one.
const leastSteps = 5

// steadiness follows the launches of a block.
type steadiness struct {
	seen      Compiles
	isSeen    map[canon.Digest]bool
	firstStep int
	changes   []change
}

type change struct {
	Event
	step int
}

// AddLaunch notes a launch in the given step.
func (s *steadiness) AddLaunch(l *outcome.Launch, step int) {
	if s.isSeen == nil {
		s.isSeen, s.firstStep = map[canon.Digest]bool{}, step
	}
	// The single ops of irregular work do repeat, so it is judged by the program that it would have been.
	if l = cmp.Or(l.Undivided, l); s.isSeen[l.Program.Digest()] {
		return
	}
	site, cause := s.seen.Cause(l)
	s.isSeen[l.Program.Digest()], s.changes = true, append(s.changes, change{Event{Kind: Change, Site: site, Cause: cause}, step})
	s.seen.remember(l.Exact)
}

// Verdict is what a report says of a block's loop.
type Verdict struct {
	// IsSteady is nil if the block had too few steps to tell.
	IsSteady *bool `json:"is_steady"`
	// Changes holds the first change of each step that kept the loop from being steady, the commonest first.
	Changes []Event `json:"changes"`
}

// Verdict is for a block that has ended in the given step.
func (s *steadiness) Verdict(lastStep int) Verdict {
	if s.isSeen == nil || lastStep-s.firstStep+1 < leastSteps {
		return Verdict{Changes: []Event{}}
	}
	var counted Report
	next := s.firstStep + (lastStep-s.firstStep+1)/2
	for _, c := range s.changes {
		// What follows a change within its step is as a rule only a consequence.
		if c.step >= next && c.step < lastStep {
			counted.Add(c.Event, new(Cost))
			next = c.step + 1
		}
	}
	changes := counted.Events()
	isSteady := len(changes) == 0
	return Verdict{&isSteady, changes}
}
