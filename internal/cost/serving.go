package cost

import (
	"torchtpu-go/internal/tpus"
)

// ServedStep is one rank's share of a step of a server with tensor parallelism.
type ServedStep struct {
	Ranks, AllReduces int
	// WeightBytes and CacheBytes are read from HBM, and ReducedBytes is the size of each all-reduce.
	WeightBytes, CacheBytes, ReducedBytes float64
	MatMulFLOPs, AttentionFLOPs           float64
}

// On returns the step's time. Matmuls and attention take turns, and each is bound by its arithmetic or by its reading.
func (s ServedStep) On(slice tpus.Slice) (seconds Seconds) {
	for _, part := range [][2]float64{{s.MatMulFLOPs, s.WeightBytes}, {s.AttentionFLOPs, s.CacheBytes}} {
		compute, memory := part[0]/(slice.FLOPs*matmulEfficiency), part[1]/(slice.Bandwidth*bandwidthEfficiency)
		if compute > memory {
			seconds.Compute += compute
		} else {
			seconds.Memory += memory
		}
	}
	seconds.Links = float64(s.AllReduces) * model{slice}.groupSeconds("all_reduce", s.Ranks, s.ReducedBytes)
	return seconds
}
