// Package cost estimates the memory and the time of a program on a TPU, from its StableHLO and with no compiler.
//
// It first guesses how XLA would fuse the program into runs, each of which reads its operands once and writes
// its results once. The temporaries are the results that are alive together. A run takes as long as its
// arithmetic or its memory traffic, whichever is longer. docs/cost-model.md holds this against published figures.
package cost

import (
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/tpus"
)

// Bytes is an estimate of some memory, between its lower and upper ends.
type Bytes struct{ Low, Likely, High int }

// Exactly returns the Bytes of what is known for certain.
func Exactly(bytes int) Bytes { return Bytes{bytes, bytes, bytes} }

func (b Bytes) Plus(other Bytes) Bytes {
	return Bytes{b.Low + other.Low, b.Likely + other.Likely, b.High + other.High}
}

func (b Bytes) Max(other Bytes) Bytes {
	return Bytes{max(b.Low, other.Low), max(b.Likely, other.Likely), max(b.High, other.High)}
}

// Seconds divides some time by what bounds it.
type Seconds struct {
	Compute float64 `json:"compute"`
	Memory  float64 `json:"memory"`
	Links   float64 `json:"links"`
}

func (s Seconds) Total() float64 { return s.Compute + s.Memory + s.Links }

// Plus returns s with some multiple of another added.
func (s Seconds) Plus(other Seconds, times float64) Seconds {
	return Seconds{s.Compute + times*other.Compute, s.Memory + times*other.Memory, s.Links + times*other.Links}
}

// Share is the part of a program's time, or of its temporaries at their peak, that comes from one op.
type Share struct {
	Origin  string
	Seconds Seconds
	FLOPs   float64
	Bytes   int
}

// Program is the model's account of one launch.
type Program struct {
	// Aliased is the part of the outputs that takes the memory of arguments.
	Arguments, Outputs, Aliased int
	Code, Temporaries           Bytes
	Seconds                     Seconds
	// FLOPs counts the operations of the matmuls and convolutions, without any padding.
	FLOPs  float64
	Shares []Share
}

const (
	// The code of a run is about this large. Google's compiler gave 6.6 MB for some 70 matmuls and 100 other runs.
	matmulCodeBytes, otherCodeBytes = 64 << 10, 16 << 10
	// TemporariesMargin gives the upper estimate. The compiler may fuse less than we guess, choose an order of dimensions that pads more, and leave gaps.
	// Its figure for GPT-2 takes a factor of 1.7.
	TemporariesMargin = 2
)

// Of estimates one launch of a main function on one device of a slice.
func Of(main *stablehlo.Block, slice tpus.Slice) (p Program) {
	m := model{slice}
	for _, param := range main.Params {
		p.Arguments += m.bytes(param)
		if param.IsDonated {
			p.Aliased += m.bytes(param)
		}
	}
	for _, result := range main.Results {
		p.Outputs += m.bytes(result)
	}
	p.Aliased = min(p.Aliased, p.Outputs)
	s := m.schedule(main, false)
	code := s.codeBytes()
	p.Code = Bytes{code / 2, code, 2 * code}
	work := m.workOf(s, scalars{})
	p.Seconds, p.FLOPs, p.Shares = work.seconds, work.flops, work.shares

	memory := m.temporariesOf(s)
	p.Temporaries = Bytes{memory.besideOutputs, memory.inHBM, TemporariesMargin * memory.all}
	p.Shares = append(p.Shares, memory.shares...)
	return p
}

// model is the cost model for one slice.
type model struct{ tpus.Slice }

func (m model) bytes(v *stablehlo.Value) int { return TiledBytes(v.Type, m.Generation) }
