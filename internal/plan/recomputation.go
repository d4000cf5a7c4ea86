package plan

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/dustin/go-humanize"

	"torchtpu-go/internal/cost"
)

// A script runs once for all slices, with no limit on its memory. So what package recompute would drop on each is worked out from
// the lives of its tensors: those that wait for the backward pass, the cheapest for each byte first.

// again is the cost of computing a block a second time.
type again struct {
	cost.Seconds
	flops float64
}

// LargestBatch says how many times the script's batch would fit, by the upper estimate.
type LargestBatch struct {
	With    float64 `json:"with_recomputation"`
	Without float64 `json:"without_recomputation"`
	// Size is the first dimension of the step's largest upload, which is taken for its batch. It is zero if there is none.
	Size int `json:"script_batch_size"`
}

// mostTimes ends the search for a script whose memory hardly depends on its batch.
const mostTimes = 1 << 20

// addRecomputation returns the fewest blocks that must be dropped for the run to fit, or all that can be if it never does.
func (w weighing) addRecomputation(report *Report) map[*block]again {
	if len(w.stepEnds) == 0 {
		return nil
	}
	a := w.footprint().advisor(report, 0)
	blocks, costs := a.droppable()
	dropping := func(count int) advisor {
		a.dropped = map[*block]again{}
		for _, b := range blocks[:count] {
			a.dropped[b] = costs[b]
		}
		return a
	}
	if slices.ContainsFunc(w.blocks, a.growsWithBatch) {
		report.LargestBatch = &LargestBatch{dropping(len(blocks)).mostTimes(), dropping(0).mostTimes(), a.batchSize()}
	}
	if !w.Recomputes {
		return nil
	}
	return dropping(sort.Search(len(blocks), func(count int) bool { return dropping(count).fitsAfter(change{}) })).dropped
}

// droppable returns such blocks in the order in which they would go. Those that one op makes in one launch share its cost there.
func (a advisor) droppable() (blocks []*block, costs map[*block]again) {
	type maker struct {
		launch int
		op     string
	}
	bytes, costs := map[maker]int{}, map[*block]again{}
	for _, b := range a.blocks {
		if b.op != fromHost && a.isSaved(b) && b.Bytes() > 0 {
			blocks = append(blocks, b)
			bytes[maker{b.born, b.op}] += b.Bytes()
		}
	}
	for _, b := range blocks {
		launch, part, sum := a.launches[b.born], float64(b.Bytes())/float64(bytes[maker{b.born, b.op}]), again{}
		for _, share := range a.costs[launch.collected].Shares {
			if _, op := launch.cause(share.Origin); op == b.op {
				sum = again{sum.Plus(share.Seconds, part), sum.flops + share.FLOPs*part}
			}
		}
		costs[b] = sum
	}
	// Gathered weights are not kept, so no matmul of a sharded model runs again.
	blocks = slices.DeleteFunc(blocks, func(b *block) bool { return a.shards > 1 && costs[b].flops > 0 })
	// A step's launches are counted from its end, since the first step also builds the model.
	placeInStep := func(b *block) int {
		step, _ := slices.BinarySearch(a.stepEnds, b.born+1)
		return b.born - a.stepEnds[min(step, len(a.stepEnds)-1)]
	}
	perByte := func(b *block) float32 { return float32(costs[b].Total() / float64(b.Bytes())) }
	slices.SortStableFunc(blocks, func(x, y *block) int {
		return cmp.Or(cmp.Compare(perByte(x), perByte(y)), placeInStep(x)-placeInStep(y))
	})
	return blocks, costs
}

// mostTimes returns the largest multiple of the script's batch that fits, in hundredths.
func (a advisor) mostTimes() float64 {
	return float64(sort.Search(100*mostTimes, func(i int) bool { return a.peakAt(change{}, float64(i+1)/100) > a.slice.Memory })) / 100
}

func (a advisor) batchSize() (size int) {
	largest := 0
	begin, end := a.lastStep()
	for _, b := range a.blocks {
		if b.op == fromHost && b.role == noRole && begin <= b.firstUse && b.firstUse < end && len(b.Dims) > 1 && b.Bytes() > largest && !a.weightSizes[b.Elements()] {
			largest, size = b.Bytes(), b.Dims[0]
		}
	}
	return size
}

func (l *LargestBatch) sentence() string {
	amount := func(times float64) string {
		if l.Size > 0 {
			return humanize.Comma(int64(math.Floor(times * float64(l.Size))))
		}
		return humanize.CommafWithDigits(times, 2)
	}
	unit := "as a multiple of the script's"
	if l.Size > 0 {
		unit = fmt.Sprint("where the script's is ", l.Size)
	}
	return fmt.Sprintf("the largest that fits is %s with recomputation and %s without, %s", amount(l.With), amount(l.Without), unit)
}
