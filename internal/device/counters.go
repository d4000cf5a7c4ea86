package device

import (
	"maps"
	"sync/atomic"
	"time"
)

// Counters count what the runtime has done. Those that are not atomic need the recording lock.
type Counters struct {
	Ops, launches, hostReads         int
	fallbacks                        map[string]int
	compiles, compileTime, cacheHits atomic.Int64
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
		Compiles: int(c.compiles.Load()), CacheHits: int(c.cacheHits.Load()),
		CompileSeconds: time.Duration(c.compileTime.Load()).Seconds(),
	}
}

// Reset zeroes the counters.
func (c *Counters) Reset() {
	c.Ops, c.hostReads, c.launches, c.fallbacks = 0, 0, 0, nil
	c.compiles.Store(0)
	c.cacheHits.Store(0)
	c.compileTime.Store(0)
}
