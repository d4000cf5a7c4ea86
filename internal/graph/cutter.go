package graph

import (
	"hash/fnv"
	"slices"
)

const (
	// A cut is chosen once windowOps ops are pending, so that temporaries have had time to die.
	windowOps = 192
	// A program that no read or hint ends weighs at least minWeight. Most ops weigh one.
	minWeight   = 64
	heavyWeight = 8
	// A repeat that the window cuts off is believed after this many ops. Shorter stretches, such as a
	// normalization, recur within one layer.
	minUnfinished = 32
)

// OpKind is all that the choice of a cut knows about an op. It leaves out sizes and numbers.
type OpKind struct {
	hash uint64
	// heavy marks matmuls and convolutions. XLA fuses little into them, so a cut before one is cheap.
	heavy bool
	// onLists marks foreach ops.
	onLists bool
}

// NewOpKind returns the same kind for the same name in every process.
func NewOpKind(name string, heavy, onLists bool) OpKind {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return OpKind{hash.Sum64(), heavy, onLists}
}

// cutter chooses cuts such that equal layers and equal iterations yield equal programs. Where a stretch
// of ops is followed by the same again, it cuts around each repeat. Elsewhere it cuts at the place with the
// highest priority, which hashes the ops that led up to it. So a loop too long to be seen twice is still cut
// at the same places in each round.
type cutter struct {
	marks []mark
	// repeated holds the marks of the last program, if that was a repeat.
	repeated []mark
	// recent mixes the kinds of the last eight ops: each is shifted out after that many.
	recent uint64
	// end is the number of nodes when the last op ended.
	end     int
	onLists bool
}

// mark is the place before an op.
type mark struct {
	node, weight   int
	kind, priority uint64
}

func sameKind(a, b mark) bool { return a.kind == b.kind }

// add notes an op after which nodes are pending. A run of foreach ops counts as one, and stays whole.
func (c *cutter) add(op OpKind, nodes int) {
	if nodes == c.end {
		return
	}
	if !op.onLists || !c.onLists || len(c.marks) == 0 {
		c.recent = c.recent<<8 ^ op.hash
		m := mark{c.end, 1, op.hash, Mix(c.recent) >> 1}
		if op.heavy {
			m.weight, m.priority = heavyWeight, m.priority|1<<63
		}
		c.marks = append(c.marks, m)
	}
	c.end, c.onLists = nodes, op.onLists
}

// next chooses a cut, and returns how many nodes come before it.
func (c *cutter) next() int { return c.take(c.choose(len(c.marks))) }

// nextOfLast is next for when no more ops will come. Only the end of a run of repeats leaves a light remainder.
func (c *cutter) nextOfLast() int {
	limit := len(c.marks)
	for weight := 0; limit > 0 && weight < minWeight; weight += c.marks[limit].weight {
		limit--
	}
	return c.take(c.choose(limit))
}

// choose returns the mark to cut at, or else the number of marks. A cut by priority lies below limit.
func (c *cutter) choose(limit int) int {
	if count := len(c.repeated); count > 0 && count <= len(c.marks) && slices.EqualFunc(c.marks[:count], c.repeated, sameKind) {
		return count
	}
	c.repeated = c.repeated[:0]
	switch start, period := c.firstRepeat(); {
	case period > 0 && start > 0:
		return start
	case period > 0:
		c.repeated = append(c.repeated, c.marks[:period]...)
		return period
	}
	best := c.enough(0)
	if best >= limit {
		return len(c.marks)
	}
	for i := best; i < limit; i++ {
		if c.marks[i].priority > c.marks[best].priority {
			best = i
		}
	}
	return best
}

// enough returns the first mark by which the ops from start on are worth a program. It may lie past the end.
func (c *cutter) enough(start int) int {
	for weight := 0; weight < minWeight; start++ {
		if start == len(c.marks) {
			return start + 1
		}
		weight += c.marks[start].weight
	}
	return start
}

// firstRepeat finds the earliest stretch of ops that is worth a program and comes twice in a row, and of
// those the shortest. The period is zero if there is none. In a full window the second may be unfinished.
func (c *cutter) firstRepeat() (start, period int) {
	marks := c.marks[:min(len(c.marks), 2*windowOps)]
	for start := range marks {
		for again := c.enough(start); again < len(marks); again++ {
			if marks[again].kind != marks[start].kind {
				continue
			}
			period := again - start
			seen := min(period, len(marks)-again)
			if seen < period && (seen < minUnfinished || len(c.marks) < windowOps) {
				break
			}
			if slices.EqualFunc(marks[start:start+seen], marks[again:again+seen], sameKind) {
				return start, period
			}
		}
	}
	return 0, 0
}

// take drops the first count marks, and returns the number of their nodes.
func (c *cutter) take(count int) (nodes int) {
	nodes = c.end
	if count < len(c.marks) {
		nodes = c.marks[count].node
	}
	c.marks, c.end = slices.Delete(c.marks, 0, count), c.end-nodes
	for i := range c.marks {
		c.marks[i].node -= nodes
	}
	return nodes
}

func (c *cutter) reset() { *c = cutter{marks: c.marks[:0], repeated: c.repeated[:0]} }

// Mix is SplitMix64's finaliser: a bijection in which every bit depends on every other.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
