package dispatch

import (
	"slices"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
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
	generator *device.Generator
	// start is its state when the capture first saw it, and advance is how far the whole capture took it.
	start   device.Generator
	advance uint64
}

type draw struct {
	source  int
	advance uint64
}

// watch returns the place of a generator among the sources.
func (d *draws) watch(generator *device.Generator) int {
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
func (d *draws) add(generator *device.Generator) uint64 {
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

// forKeys returns the draws for a kernel, given the number of the draw behind each of its keys.
func (d *draws) forKeys(numbers []uint64) draws {
	kept := draws{sources: slices.Clone(d.sources)}
	for i := range kept.sources {
		kept.sources[i].advance, _ = kept.sources[i].advanced()
	}
	for _, number := range numbers {
		kept.keys = append(kept.keys, d.keys[number])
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

// appendKeys appends the keys of one replay, and advances the generators.
func (d *draws) appendKeys(keys []uint64) []uint64 {
	for _, key := range d.keys {
		state := *d.sources[key.source].generator
		state.Offset += key.advance
		keys = append(keys, state.NextKey())
	}
	for _, s := range d.sources {
		s.generator.Offset += s.advance
	}
	return keys
}
