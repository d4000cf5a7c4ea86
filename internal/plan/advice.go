package plan

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tpus"
)

// Advice is a change to the script or to its slice, with the upper estimate of the peak after it. The script is not run
// again for that: each of its tensors is counted at the size that the change would give it.
type Advice struct {
	// Changes holds one or more of "bfloat16", "checkpointing", "batch" and "sharding".
	Changes []string `json:"changes"`
	What    string   `json:"what"`
	// TPU is the slice to rent, and BatchDivisor what the batch is to be divided by.
	TPU          string `json:"tpu"`
	BatchDivisor int    `json:"batch_divisor"`
	Saves        int    `json:"saves_bytes"`
	PeakBytes    int    `json:"peak_hbm_bytes"`
	Fits         bool   `json:"fits"`
}

// change is some changes together. Its zero value is none.
type change struct {
	narrows, checkpoints bool
	// batchHalvings is how often the batch is halved.
	batchHalvings int
	// shardedOver is a slice with more devices, or has no generation.
	shardedOver tpus.Slice
}

const mostBatchHalvings = 4

// advisor works out the peak after a change.
type advisor struct {
	footprint
	// weightSizes holds the elements of each parameter, as it is stored and as it is gathered.
	weightSizes map[int]bool
	// shards is the number of ranks that the parameters are divided among already.
	shards int
	// computesNarrowly says that the script's activations are what they will be with narrow parameters too.
	computesNarrowly bool
	// layerBytes is the most of the parameters that one launch uses, and recomputedBytes the most that one saves.
	layerBytes, recomputedBytes int
}

// growsWithBatch tells activations from the copies of parameters, which only their sizes give away.
func (a advisor) growsWithBatch(b *block) bool {
	return b.role == noRole && !b.isExchanged && !a.weightSizes[b.Elements()] && b.died != never
}

// isSaved reports whether a block waits for the backward pass, and is no input of the next layer.
func (a advisor) isSaved(b *block) bool {
	return a.growsWithBatch(b) && len(a.stepEnds) > 0 && b.firstUse != never && b.firstUse > b.born+1
}

func (f footprint) advisor(report *Report, peakAt int) advisor {
	a := advisor{footprint: f, weightSizes: map[int]bool{}, shards: 1, computesNarrowly: !slices.Equal(report.MatMulDTypes, []string{"float32"})}
	if slices.ContainsFunc(f.programs, func(p *collected) bool { return slices.Contains(p.Ops(), "reduce_scatter") }) {
		a.shards = f.Ranks
	}
	for _, b := range f.blocks {
		if b.role == parameter {
			a.weightSizes[b.Elements()], a.weightSizes[b.Elements()*a.shards] = true, true
		}
	}
	layers, saved := map[int]int{}, map[int]int{}
	f.liveAt(peakAt, func(b *block, bytes int) {
		switch {
		case b.role == gradient:
			layers[b.born] += bytes
			a.layerBytes = max(a.layerBytes, layers[b.born])
		case b.role == parameter:
			a.layerBytes = max(a.layerBytes, bytes)
		case a.isSaved(b):
			saved[b.born] += bytes
			a.recomputedBytes = max(a.recomputedBytes, saved[b.born])
		}
	})
	return a
}

func (a advisor) peakAfter(c change) int { return a.peakAt(c, 1/float64(int(1)<<c.batchHalvings)) }

// peakAt is peakAfter for a batch of so many times the script's.
func (a advisor) peakAt(c change, batch float64) (peak int) {
	part, extra := 1.0, 0.0
	if c.shardedOver.Generation != nil {
		part = float64(a.shards) / float64(c.shardedOver.Ranks())
		if a.shards == 1 {
			// FSDP holds two layers whole, and the buffers in which one is gathered and its gradient is scattered.
			extra += 4 * float64(a.layerBytes)
		}
	}
	if c.checkpoints {
		extra += batch * float64(a.recomputedBytes)
	}
	held := a.held(func(b *block) float64 {
		weight := 1.0
		if c.narrows && b.DType == hlo.Float32 && (b.role != noRole || !a.computesNarrowly) {
			weight /= 2
		}
		switch {
		case b.role != noRole:
			return weight * part
		case c.checkpoints && a.isSaved(b):
			return 0
		case a.growsWithBatch(b):
			return weight * batch
		}
		return weight
	})
	for moment, bytes := range held {
		// A program with no matmul, such as an optimizer's, is taken not to depend on the batch.
		temporaries := float64(a.temporaries(moment).High)
		if moment < len(a.launches) && a.costs[a.launches[moment].collected].FLOPs > 0 {
			temporaries *= batch
		}
		peak = max(peak, bytes+int(temporaries+extra)+a.code.High)
	}
	return peak
}

func (a advisor) fitsAfter(c change) bool { return a.peakAfter(c) <= a.slice.Memory }

// withBatch returns the change with the largest batch that fits, or with half the batch if none does.
func (a advisor) withBatch(c change) change {
	for c.batchHalvings = 1; c.batchHalvings <= mostBatchHalvings; c.batchHalvings++ {
		if a.fitsAfter(c) {
			return c
		}
	}
	c.batchHalvings = 1
	return c
}

// withSharding returns the change on the smallest larger slice that fits, or on the next if none does.
func (a advisor) withSharding(c change) change {
	larger := slices.DeleteFunc(a.slice.Rented(), func(s tpus.Slice) bool { return s.Ranks() <= a.shards || s.Ranks() < a.slice.Ranks() })
	if len(larger) == 0 {
		return c
	}
	c.shardedOver = larger[max(slices.IndexFunc(larger, func(s tpus.Slice) bool {
		c.shardedOver = s
		return a.fitsAfter(c)
	}), 0)]
	return c
}

// advice lists the changes that would save a twentieth of the peak or make it fit, those that fit first. If none is
// enough alone, the first is the fewest of them that are enough together.
func (f footprint) advice(report *Report, peakAt int) (all []Advice) {
	a, now := f.advisor(report, peakAt), report.PeakRange[1]
	var together change
	isEnough, combined := false, []Advice{}
	for _, with := range []func(change) change{
		func(c change) change { c.narrows = true; return c },
		func(c change) change { c.checkpoints = true; return c },
		a.withBatch, a.withSharding,
	} {
		alone := a.describe(with(change{}), now)
		if alone.Saves >= now/20 || alone.Fits && alone.Saves > 0 {
			all, isEnough = append(all, alone), isEnough || alone.Fits
		}
		if next := with(together); len(combined) == 0 && a.peakAfter(together)-a.peakAfter(next) >= a.peakAfter(together)/20 {
			if together = next; a.fitsAfter(together) {
				combined = append(combined, a.describe(together, now))
			}
		}
	}
	slices.SortStableFunc(all, func(x, y Advice) int {
		if x.Fits || y.Fits {
			return cmp.Compare(counted(y.Fits), counted(x.Fits))
		}
		return y.Saves - x.Saves
	})
	if isEnough {
		return all
	}
	return append(combined, all...)
}

func (a advisor) describe(c change, now int) Advice {
	advice := Advice{TPU: a.slice.String(), BatchDivisor: 1 << c.batchHalvings, PeakBytes: a.peakAfter(c)}
	var phrases []string
	add := func(name, phrase string) {
		advice.Changes, phrases = append(advice.Changes, name), append(phrases, phrase)
	}
	if c.narrows {
		add("bfloat16", "keep the model in bfloat16")
	}
	if c.checkpoints {
		add("checkpointing", "checkpoint each layer")
	}
	if c.batchHalvings > 0 {
		add("batch", fmt.Sprintf("divide the batch by %d", advice.BatchDivisor))
	}
	if c.shardedOver.Generation != nil {
		advice.TPU = c.shardedOver.String()
		add("sharding", "shard the model with FSDP over a "+advice.TPU)
	}
	advice.What = english.WordSeries(phrases, "and")
	advice.Saves, advice.Fits = now-advice.PeakBytes, advice.PeakBytes <= a.slice.Memory
	return advice
}
