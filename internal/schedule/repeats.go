package schedule

import (
	"slices"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// We want equal layers and equal steps to yield equal programs, so that they compile once. Where a stretch of ops is
// followed by the same again, eager work is cut around each repeat. Elsewhere it is cut at the place with the highest
// priority, which hashes the ops that led up to it. So a loop too long to be seen twice is still cut at the same
// places in each round.

// These were chosen so that a layer of the GPT, the Llama or the ResNet in the benchmarks is one program.
const (
	// A cut is due once this many ops are pending. By then a layer has been seen again, and its temporaries have died.
	windowOps = 192
	// A program that nothing else ends weighs at least minWeight. Most ops weigh one.
	minWeight   = program.MinKernels
	heavyWeight = 8
	// A repeat that the window cuts off is believed after this many ops. Shorter stretches, such as a
	// normalization, recur within one layer.
	minUnfinished = 32
)

// These bound what pending work may hold, and are not tuned. One foreach op records a kernel for each tensor.
const (
	maxPendingKernels = 1 << 14
	maxHeldBytes      = 1 << 30
)

// Due returns the cut that a thread's work needs at the end of an op, or zero. Last is to be repeated until nothing is left.
func Due(t *tape.Thread) Cut {
	switch {
	case len(t.Nodes) > maxPendingKernels, len(t.Nodes) == 0 && len(t.Writes) > 0:
		return Last
	case len(t.Ops) >= windowOps, t.HeldBytes > maxHeldBytes && len(t.Nodes) > 0:
		return Next
	}
	return 0
}

// A short forward pass fills no window, so the device would idle until the backward pass had been recorded too. That matters only
// where the two take a like time: less work is not worth a launch, and more dwarfs the wait. Both limits were chosen on the qwen
// and dlrm examples.
const leastForwardWork, mostForwardWork = launchWork, 32 * launchWork

// IsDueBeforeBackward reports whether all of a thread's work is to be cut as a backward pass begins.
func IsDueBeforeBackward(t *tape.Thread) bool {
	work := 0
	for i := range t.Nodes {
		if k := t.Nodes[i].Kernel; k != nil {
			work += k.Weight().Work
		}
	}
	return work >= leastForwardWork && work <= mostForwardWork
}

func (p *planner) cutAroundRepeats() {
	c := cutter{p.Ops, p.Work.Repeat}
	p.Schedule.Count = c.next(p.Cut == Last)
	p.Schedule.Repeat = c.repeat
	p.Load(p.Schedule.Count)
}

// cutter divides a list of ops into programs.
type cutter struct {
	ops []tape.Op
	// repeat holds the kinds of the last program's ops, if that was a repeat.
	repeat []uint64
}

// next takes the ops of one program, and returns the End of the last. If no more ops will come, only the end of
// a run of repeats leaves a light remainder.
func (c *cutter) next(isLast bool) (end int) {
	limit := len(c.ops)
	for weight := 0; isLast && limit > 0 && weight < minWeight; weight += weightOf(&c.ops[limit]) {
		limit--
	}
	if count := c.choose(limit); count > 0 {
		end, c.ops = c.ops[count-1].End, c.ops[count:]
	}
	return end
}

// choose returns the number of ops before the cut. A cut by priority lies below limit.
func (c *cutter) choose(limit int) int {
	if count := len(c.repeat); count > 0 && count <= len(c.ops) && slices.EqualFunc(c.ops[:count], c.repeat, func(op tape.Op, kind uint64) bool { return op.Hash == kind }) {
		return count
	}
	c.repeat = nil
	kinds := make([]uint64, min(len(c.ops), 2*windowOps))
	for i := range kinds {
		kinds[i] = c.ops[i].Hash
	}
	switch start, period := c.firstRepeat(kinds); {
	case period > 0 && start > 0:
		return start
	case period > 0:
		c.repeat = kinds[:period]
		return period
	}
	best := c.enough(0)
	if best >= limit {
		return len(c.ops)
	}
	for i := best; i < limit; i++ {
		if priorityOf(&c.ops[i]) > priorityOf(&c.ops[best]) {
			best = i
		}
	}
	return best
}

func weightOf(op *tape.Op) int {
	if op.IsHeavy {
		return heavyWeight
	}
	return 1
}

func priorityOf(op *tape.Op) uint64 {
	if op.IsHeavy {
		return kernel.Mix(op.Context)>>1 | 1<<63
	}
	return kernel.Mix(op.Context) >> 1
}

// enough returns the first op by which those from start on are worth a program. It may lie past the end.
func (c *cutter) enough(start int) int {
	for weight := 0; weight < minWeight; start++ {
		if start == len(c.ops) {
			return start + 1
		}
		weight += weightOf(&c.ops[start])
	}
	return start
}

// firstRepeat finds the earliest stretch of ops that is worth a program and comes twice in a row, and of
// those the shortest. The period is zero if there is none. In a full window the second may be unfinished.
func (c *cutter) firstRepeat(kinds []uint64) (start, period int) {
	for start := range kinds {
		for again := c.enough(start); again < len(kinds); again++ {
			period, seen := again-start, min(again-start, len(kinds)-again)
			if seen < period && (seen < minUnfinished || len(c.ops) < windowOps) {
				break
			}
			if matched(kinds[start:again], kinds[again:]) == seen {
				return start, period
			}
		}
	}
	return 0, 0
}

// run is a stretch that repeats with a period.
type run struct{ begin, end, period int }

// longestRun is firstRepeat for work that is known whole. It returns the run of at least two periods in which the most
// weight repeats, or the zero run.
func longestRun(kinds []uint64, weights []int, begin, end int) (best run) {
	most := 0
	for period := 1; 2*period <= end-begin; period++ {
		for start := begin; start+2*period <= end; start++ {
			length := matched(kinds[start:end], kinds[start+period:end])
			if repeated := sum(weights[start:][:length]); length >= period && repeated > most {
				best, most = run{start, start + length + period, period}, repeated
			}
			start += length
		}
	}
	return best
}

// matched returns how many kinds two lists have in common at their starts.
func matched(a, b []uint64) (count int) {
	for count < min(len(a), len(b)) && a[count] == b[count] {
		count++
	}
	return count
}

func sum(items []int) (total int) {
	for _, item := range items {
		total += item
	}
	return total
}
