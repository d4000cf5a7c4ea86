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
)

// OpKind is all that the choice of a cut knows about an op. It leaves out shapes and numbers.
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

// cutter does content-defined chunking. The place before each op has a priority, which hashes the
// ops that led up to it. In a repeating sequence each repeat has the same priorities, so equal layers
// and equal iterations yield equal programs.
type cutter struct {
	marks []mark
	// recent mixes the kinds of the last eight ops: each is shifted out after that many.
	recent uint64
	// end is the number of nodes when the last op ended.
	end     int
	onLists bool
	// recurs is reused from cut to cut.
	recurs map[uint64]int
}

// mark is the place before an op.
type mark struct {
	node, weight int
	priority     uint64
}

// add notes an op after which nodes are pending. A run of foreach ops counts as one, and stays whole.
func (c *cutter) add(op OpKind, nodes int) {
	if nodes == c.end {
		return
	}
	if !op.onLists || !c.onLists || len(c.marks) == 0 {
		c.recent = c.recent<<8 ^ op.hash
		m := mark{c.end, 1, Mix(c.recent) >> 1}
		if op.heavy {
			m.weight, m.priority = heavyWeight, m.priority|1<<63
		}
		c.marks = append(c.marks, m)
	}
	c.end, c.onLists = nodes, op.onLists
}

// next chooses a cut, and returns how many nodes come before it.
func (c *cutter) next() int { return c.take(c.choose(len(c.marks))) }

// nextOfLast is next for when no more ops will come. It leaves no remainder that is too light.
func (c *cutter) nextOfLast() int {
	limit := len(c.marks)
	for weight := 0; limit > 0 && weight < minWeight; weight += c.marks[limit].weight {
		limit--
	}
	return c.take(c.choose(limit))
}

// choose returns the mark below limit to cut at, or else the number of marks.
func (c *cutter) choose(limit int) int {
	first := 0
	for weight := 0; first < limit && weight < minWeight; first++ {
		weight += c.marks[first].weight
	}
	if first >= limit {
		return len(c.marks)
	}
	// Within a run of repeats, cut at the same place as last time.
	if i := slices.IndexFunc(c.marks[first:limit], func(m mark) bool { return m.priority == c.marks[0].priority }); i >= 0 {
		return first + i
	}
	// Before such a run, cut in its first repeat, so that the others can share a program.
	if c.recurs == nil {
		c.recurs = map[uint64]int{}
	}
	clear(c.recurs)
	for i, m := range c.marks {
		c.recurs[m.priority] = i
	}
	best, repeats := first, false
	for i := first; i < limit; i++ {
		m := c.marks[i]
		switch recurs := c.recurs[m.priority] > i; {
		case recurs && !repeats:
			best, repeats = i, true
			limit = min(limit, i+1+slices.IndexFunc(c.marks[i+1:], func(later mark) bool { return later.priority == m.priority }))
		case recurs == repeats && m.priority > c.marks[best].priority:
			best = i
		}
	}
	return best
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

func (c *cutter) reset() { *c = cutter{marks: c.marks[:0], recurs: c.recurs} }

// Mix is SplitMix64's finaliser: a bijection in which every bit depends on every other.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
