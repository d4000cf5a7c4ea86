package session

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
)

// draws are the random keys of a graph. Each is known by how far its generator had advanced since the capture
// began. So a replay draws what eager code would, even where that returns to a saved state, as
// activation checkpointing does.
type draws struct {
	sources []drawn
	keys    []draw
}

// drawn is a generator that a graph uses. The shim keeps it alive.
type drawn struct {
	generator *kernel.Generator
	// start is its state when the capture first saw it, and advance is how far the whole capture took it.
	start   kernel.Generator
	advance uint64
}

type draw struct {
	source  int
	advance uint64
}

// watch returns the place of a generator among the sources.
func (d *draws) watch(generator *kernel.Generator) int {
	i := slices.IndexFunc(d.sources, func(s drawn) bool { return s.generator == generator })
	if i < 0 {
		i, d.sources = len(d.sources), append(d.sources, drawn{generator: generator, start: *generator})
	}
	return i
}

// advanced returns how far the generator is beyond its start, unless it has been set to an unrelated state.
func (s *drawn) advanced() (advance uint64, ok bool) {
	if now := *s.generator; now.Seed == s.start.Seed && now.Offset >= s.start.Offset {
		return now.Offset - s.start.Offset, true
	}
	return 0, false
}

// add notes a draw in a capture, and returns its number, which is recorded in the place of a key.
func (d *draws) add(generator *kernel.Generator) uint64 {
	source := d.watch(generator)
	advance, ok := d.sources[source].advanced()
	if !ok {
		panic(fault.New(fault.Runtime, "a generator was seeded while a graph was being captured on tpu, "+
			"and a replay would not seed it again. Seed it before a replay."))
	}
	generator.NextKey()
	d.keys = append(d.keys, draw{source, advance})
	return uint64(len(d.keys) - 1)
}

// finished returns the draws for a graph, once its capture has ended.
func (d *draws) finished() draws {
	kept := draws{slices.Clone(d.sources), d.keys}
	for i := range kept.sources {
		kept.sources[i].advance, _ = kept.sources[i].advanced()
	}
	return kept
}

// rewind takes the draws of a capture back.
func (d *draws) rewind() {
	for _, s := range d.sources {
		if _, ok := s.advanced(); ok {
			*s.generator = s.start
		}
	}
}

// key returns that of a draw in the next replay.
func (d *draws) key(number uint64) uint64 {
	state := *d.sources[d.keys[number].source].generator
	state.Offset += d.keys[number].advance
	return state.NextKey()
}

// advance takes the generators past one replay.
func (d *draws) advance() {
	for _, s := range d.sources {
		s.generator.Offset += s.advance
	}
}
