package device

import "torchtpu-go/internal/graph"

// Generator is the whole state of a random generator. It lives in the shim's generator object,
// with this layout, so that seeding does not start the runtime.
type Generator struct {
	Seed, Offset uint64
}

// NextKey returns the key for one op's random bits. Saved states depend on this formula.
func (g *Generator) NextKey() uint64 {
	const goldenRatio = 0x9e3779b97f4a7c15
	// torch.cuda's offsets are multiples of four, and code that sets offsets relies on it.
	g.Offset += 4
	return graph.Mix(graph.Mix(g.Seed) + g.Offset*goldenRatio)
}
