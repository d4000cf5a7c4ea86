package graph

import (
	"hash/fnv"
	"slices"
)

const (
	// A program that no read or hint ends holds from minOps to minOps+searchOps ops.
	minOps    = 64
	searchOps = 128
	// One foreach op records a kernel for each tensor, so kernels need a bound of their own.
	maxPendingKernels = 1 << 14
	maxHeldBytes      = 1 << 30
)

// OpKind is all that the choice of a cut knows about an op. It leaves out shapes and numbers.
type OpKind struct {
	hash uint64
	// heavy marks products and convolutions. XLA fuses little into them, so a cut before one is cheap.
	heavy bool
}

// NewOpKind returns the same kind for the same name in every process.
func NewOpKind(name string, heavy bool) OpKind {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return OpKind{hash.Sum64(), heavy}
}

// cutter does content-defined chunking. It cuts before the op, within a window, whose recent history
// hashes highest. In a repeating sequence that is the same op of each repeat, so equal layers and
// equal iterations yield equal programs. The cut lies behind the newest op, where temporaries have
// had time to die.
type cutter struct {
	marks []mark
	// recent mixes the kinds of the last eight ops: each is shifted out after that many.
	recent uint64
	// end is the number of nodes when the last op ended.
	end int
}

// mark is the place before an op.
type mark struct {
	node     int
	priority uint64
}

// add notes an op after which nodes are pending, and says how many of them to cut off.
func (c *cutter) add(op OpKind, nodes int) (count int, due bool) {
	if nodes == c.end {
		return 0, false
	}
	c.recent = c.recent<<8 ^ op.hash
	priority := Mix(c.recent) >> 1
	if op.heavy {
		priority |= 1 << 63
	}
	c.marks, c.end = append(c.marks, mark{c.end, priority}), nodes
	if len(c.marks) < minOps+searchOps {
		return 0, false
	}
	best := minOps
	for i := minOps; i < len(c.marks); i++ {
		if c.marks[i].priority > c.marks[best].priority {
			best = i
		}
	}
	count = c.marks[best].node
	c.marks, c.end = slices.Delete(c.marks, 0, best), nodes-count
	for i := range c.marks {
		c.marks[i].node -= count
	}
	return count, true
}

func (c *cutter) reset() { *c = cutter{marks: c.marks[:0]} }

// Mix is SplitMix64's finaliser: a bijection in which every bit depends on every other.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
