package stream

import (
	"maps"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/pjrt"
)

// Counters count what the backend has done. They need the recording lock.
type Counters struct {
	Ops, PredictedOps, launches, hostReads, recomputedBytes int
	fallbacks                                               map[string]int
	compiler                                                *compile.Compiler
	plugin                                                  *pjrt.Plugin
	// Comparisons is counted by the queues, and needs no lock.
	Comparisons atomic.Int64
}

// Stats is what torch.tpu.stats() returns.
type Stats struct {
	Ops             int            `json:"ops"`
	PredictedOps    int            `json:"predicted_ops"`
	Launches        int            `json:"launches"`
	Compiles        int            `json:"compiles"`
	CompileSeconds  float64        `json:"compile_seconds"`
	CacheHits       int            `json:"cache_hits"`
	HostReads       int            `json:"host_reads"`
	Uploads         int            `json:"uploads"`
	Downloads       int            `json:"downloads"`
	RecomputedBytes int            `json:"recomputed_bytes"`
	Comparisons     int            `json:"rank_comparisons"`
	Fallbacks       map[string]int `json:"fallbacks"`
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
		Ops: c.Ops, PredictedOps: c.PredictedOps, Launches: c.launches, HostReads: c.hostReads, Fallbacks: fallbacks, Comparisons: int(c.Comparisons.Load()),
		Compiles: int(c.compiler.Compiles.Load()), CacheHits: int(c.compiler.DiskHits.Load()),
		Uploads: int(c.plugin.Uploads.Load()), Downloads: int(c.plugin.Downloads.Load()),
		CompileSeconds: time.Duration(c.compiler.CompileTime.Load()).Seconds(), RecomputedBytes: c.recomputedBytes,
	}
}

// Reset zeroes the counters.
func (c *Counters) Reset() {
	c.Ops, c.PredictedOps, c.hostReads, c.launches, c.recomputedBytes, c.fallbacks = 0, 0, 0, 0, 0, nil
	c.Comparisons.Store(0)
	c.plugin.Uploads.Store(0)
	c.plugin.Downloads.Store(0)
	c.compiler.Compiles.Store(0)
	c.compiler.DiskHits.Store(0)
	c.compiler.CompileTime.Store(0)
}
