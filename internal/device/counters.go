package device

import (
	"maps"
	"time"

	"torchtpu-go/internal/compile"
)

// Counters count what the runtime has done. They need the recording lock.
type Counters struct {
	Ops, launches, hostReads int
	fallbacks                map[string]int
	compiler                 *compile.Compiler
}

// Stats is what torch.tpu.stats() returns.
type Stats struct {
	Ops            int            `json:"ops"`
	Launches       int            `json:"launches"`
	Compiles       int            `json:"compiles"`
	CompileSeconds float64        `json:"compile_seconds"`
	CacheHits      int            `json:"cache_hits"`
	HostReads      int            `json:"host_reads"`
	Fallbacks      map[string]int `json:"fallbacks"`
}

// CountFallback counts one run of PyTorch's CPU kernel for an op.
func (c *Counters) CountFallback(op string) {
	if c.fallbacks == nil {
		c.fallbacks = map[string]int{}
	}
	c.fallbacks[op]++
}

// Stats returns a copy of the counters.
func (c *Counters) Stats() Stats {
	fallbacks := map[string]int{}
	maps.Copy(fallbacks, c.fallbacks)
	return Stats{
		Ops: c.Ops, Launches: c.launches, HostReads: c.hostReads, Fallbacks: fallbacks,
		Compiles: int(c.compiler.Compiles.Load()), CacheHits: int(c.compiler.DiskHits.Load()),
		CompileSeconds: time.Duration(c.compiler.CompileTime.Load()).Seconds(),
	}
}

// Reset zeroes the counters.
func (c *Counters) Reset() {
	c.Ops, c.hostReads, c.launches, c.fallbacks = 0, 0, 0, nil
	c.compiler.Compiles.Store(0)
	c.compiler.DiskHits.Store(0)
	c.compiler.CompileTime.Store(0)
}
