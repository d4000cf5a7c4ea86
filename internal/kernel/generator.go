package kernel

import "torchtpu-go/internal/abi"

// Generator is the whole state of a random generator. It lives in the shim's generator object,
// with this layout, so that seeding does not start the runtime.
type Generator struct {
	Seed, Offset uint64
}

// NextKey returns the RandomKey for one op. Saved states depend on this formula.
func (g *Generator) NextKey() uint64 {
	const goldenRatio = 0x9e3779b97f4a7c15
	g.Offset += abi.OffsetPerKey
	return Mix(Mix(g.Seed) + g.Offset*goldenRatio)
}

// Mix is SplitMix64's finaliser: a bijection in which every bit depends on every other.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
