// Package bucket decides which programs run padded, and to what sizes.
//
// Programs with the same ops and wiring form a family. The first member runs at its exact sizes. When
// the family returns in a later step with other sizes, those that changed become variables, and one
// padded variant serves every member that fits its limits. Choices depend on the op sequence alone.
package bucket

import (
	"slices"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/memo"
)

const (
	// SettlingSteps is the run of steps with the same sizes after which a program is compiled exactly.
	SettlingSteps = 16
	// A size that has run for this many steps is known to fit in memory, and serves as a limit.
	steadySteps = 4

	maxFamilies  = 1 << 9
	maxMembers   = 1 << 13
	maxInstances = 1 << 4
)

// Mode says when to pad. The values are part of the Python API.
type Mode int

const (
	Auto Mode = iota
	Off
	// Poison is Auto, with NaN and extreme integers in the padding.
	Poison
	// Force is Poison for every program, from its first launch.
	Force
)

// Shaper is the graph.Shaper of a runtime. It needs the recording lock.
type Shaper struct {
	mode Mode
	// step counts reads, backward passes and optimizer steps.
	step     int
	families memo.Table[*family]
	members  memo.Table[*member]
	// instances holds those of the latest programs that were not exact.
	instances memo.Table[*instance]
	novelty   novelty
	// piecesLeft counts the kernels of a restless program that have yet to be shaped.
	piecesLeft int
	verifies   bool
	// wanted and key are reused from call to call.
	wanted sighting
	key    []byte
}

// sighting is what a member or a family is known by: a program's digest or outline, in a mode.
type sighting struct {
	program canon.Digest
	mode    Mode
}

var sightings canon.Encoder[sighting]

func (s *Shaper) keyOf(program canon.Digest) []byte {
	s.wanted = sighting{program, s.mode}
	s.key = sightings.Append(s.key[:0], &s.wanted)
	return s.key
}

// member is what is known of one program at exact sizes.
type member struct {
	family *family
	// run counts the family's rounds in a row, up to lastRound, that have had this member.
	run, lastRound int
	isExact        bool
}

// NewShaper returns a Shaper. One that verifies panics if a padded program is not what it would build anew.
func NewShaper(verifies bool) *Shaper {
	return &Shaper{
		verifies: verifies, families: memo.New[*family](maxFamilies, nil), members: memo.New[*member](maxMembers, nil),
		instances: memo.New[*instance](maxInstances, nil), novelty: novelty{},
	}
}

// Forget drops all that has been seen of sizes. The mode and the count of steps stay.
func (s *Shaper) Forget() {
	fresh := NewShaper(s.verifies)
	s.families, s.members, s.instances, s.novelty = fresh.families, fresh.members, fresh.instances, fresh.novelty
}

// ForgetNovelty ends every streak, so that the next new programs run whole.
func (s *Shaper) ForgetNovelty() { clear(s.novelty) }

// SetMode says when the next programs are padded.
func (s *Shaper) SetMode(mode Mode) { s.mode = mode }

// EndStep marks a point after which other sizes count as a change, and not as a network's next stage.
func (s *Shaper) EndStep() { s.step++ }

// Step returns the number of steps so far.
func (s *Shaper) Step() int { return s.step }

func (s *Shaper) Shape(p *graph.Program, inputs []*graph.Value) graph.Shape {
	switch s.mode {
	case Off:
		return graph.Shape{}
	case Force:
		return forced(newInstance(p).launched(p, inputs))
	}
	isPiece := s.piecesLeft > 0
	s.piecesLeft = max(s.piecesLeft-1, 0)
	m := s.sighted(p)
	if m.family.hasRestlessOutline {
		return s.byKernel(p)
	}
	// The sizes of one piece say nothing of those around it, and to change its padding would take programs too.
	if m.run == SettlingSteps+1 && !m.isExact && !isPiece {
		m.isExact = true
		return graph.Shape{Note: "its sizes have settled, so it is no longer padded"}
	}
	if m.isExact && !slices.ContainsFunc(inputs, isPadded) {
		return graph.Shape{}
	}
	in := s.instanceOf(p).launched(p, inputs)
	in.isPiece = isPiece
	shape, isRestless := m.family.shape(in, m, s.mode == Poison, s.novelty)
	if isRestless {
		return s.byKernel(p)
	}
	if s.verifies && shape.Padded != nil {
		m.family.verify(newInstance(p).launched(p, inputs), shape.Padded, s.mode == Poison)
	}
	return shape
}

// instanceOf spares the equal layers of a model from each measuring their program again.
func (s *Shaper) instanceOf(p *graph.Program) *instance {
	in, known := s.instances.Get(s.keyOf(p.Digest()))
	if !known {
		in = newInstance(p)
		s.instances.Put(s.key, in)
	}
	return in
}

func isPadded(v *graph.Value) bool { return !v.Cell().Type.Equal(v.Type) }

// sighted returns a program's record, with this launch counted.
func (s *Shaper) sighted(p *graph.Program) *member {
	m, known := s.members.Get(s.keyOf(p.Digest()))
	if !known {
		f, known := s.families.Get(s.keyOf(p.Outline()))
		if !known {
			f = &family{step: -1, hasRestlessOutline: s.novelty.add(p, s.step, newOutlineSteps)}
			s.families.Put(s.key, f)
		}
		m = &member{family: f, lastRound: -1}
		s.members.Put(s.keyOf(p.Digest()), m)
	}
	f := m.family
	if f.step != s.step {
		f.step, f.round = s.step, f.round+1
		if f.hasRestlessOutline {
			f.returns.add(s.step)
			f.hasRestlessOutline = f.returns.count < returningSteps
		}
	}
	switch m.lastRound {
	case f.round:
	case f.round - 1:
		m.run++
	default:
		m.run = 1
	}
	m.lastRound = f.round
	return m
}
