package graph

import (
	"math"
	"slices"
)

// We want the equal layers of a compiled graph to become one program, so that they compile once. Eager work
// is cut as it arrives, but a trace is known whole, so its layers can be found exactly. It is first sliced
// before each matmul or convolution. A run of layers is then a stretch in which the slices repeat.

const (
	// Work is counted in bytes read. A processor does a few multiplications in the time that it reads one.
	productsPerByte = 4
	// A launch costs about as much as reading 5 MiB, which is a hundredth of this. Lighter layers share a launch.
	minLinkWork = 512 << 20
	// Even the lightest layers are divided among this many launches, which spares most of their compile time.
	minLaunches = 3
)

// layers finds where to cut a trace.
type layers struct {
	// These hold a figure for each slice. kinds is equal for slices that compute the same.
	kinds, nodes, work []int
	// oneRow is 1 for a slice that multiplies a matrix by one row, and else 0.
	oneRow []int
	// crossing counts the values that a cut before the slice would have to store.
	crossing []int
}

// divide cuts a trace's nodes into the parts that are to be its links. If sizes may change, the cuts do
// not depend on them, so that all sizes can share padded programs.
func divide(nodes []node, outputs []*Value, kinds map[string]OpKind, isDynamic bool) (parts [][]node) {
	sliced := slicesOf(nodes, kinds)
	l := layers{oneRow: make([]int, len(sliced)), crossing: make([]int, len(sliced))}
	known, madeIn := map[string]int{}, map[*Value]int{}
	for i, p := range newPieces(sliced, outputs) {
		key := string(p.program.Key())
		if _, ok := known[key]; !ok {
			known[key] = len(known)
		}
		work, isOneRow := workOf(p.nodes, kinds)
		if isDynamic {
			work = 0
		}
		if isOneRow {
			l.oneRow[i] = 1
		}
		l.kinds, l.nodes, l.work = append(l.kinds, known[key]), append(l.nodes, len(p.nodes)), append(l.work, work)
		for _, input := range p.inputs {
			if from, ok := madeIn[input]; ok {
				for between := from + 1; between <= i; between++ {
					l.crossing[between]++
				}
				madeIn[input] = i
			}
		}
		for _, output := range p.outputs {
			madeIn[output] = i
		}
	}
	begin := 0
	for _, end := range append(l.cuts(0, len(sliced)), len(sliced)) {
		if end > begin {
			parts, begin = append(parts, slices.Concat(sliced[begin:end]...)), end
		}
	}
	return parts
}

// slicesOf cuts before each heavy op. An optimizer's foreach ops are sliced by parameter instead.
func slicesOf(nodes []node, kinds map[string]OpKind) (sliced [][]node) {
	places, count, inLists := make([]int, len(nodes)), 1, 0
	isEmpty := true
	for i := range nodes {
		kernel := nodes[i].kernel
		if kinds[kernel.Name].onLists {
			inLists++
		}
		if places[i] = floating; kernel.onlyMoves() {
			continue
		}
		if kinds[kernel.Name].heavy && !isEmpty {
			count++
		}
		places[i], isEmpty = count-1, false
	}
	if count > 1 || inLists < minListKernels {
		return distribute(nodes, places, count)
	}
	for _, members := range connected(nodes) {
		sliced = append(sliced, make([]node, len(members)))
		for i, member := range members {
			sliced[len(sliced)-1][i] = nodes[member]
		}
	}
	return sliced
}

func (k *Kernel) onlyMoves() bool {
	return k.Name == viewName || slices.Equal(k.Rules, []string{"copy"})
}

// workOf is a rough measure of the work in a slice. It also says whether that has a matmul of one row.
func workOf(nodes []node, kinds map[string]OpKind) (work int, isOneRow bool) {
	for i := range nodes {
		n := &nodes[i]
		if n.kernel.onlyMoves() {
			continue
		}
		sizes := make([]int, 0, len(n.operands))
		for _, operand := range n.operands {
			work, sizes = work+operand.Type.Bytes(), append(sizes, operand.Type.Elements())
		}
		if kinds[n.kernel.Name].heavy && len(sizes) >= 2 && len(n.outputs) > 0 {
			// The sizes of a matmul's two factors and its result multiply to the square of its products.
			slices.Sort(sizes)
			result := n.outputs[0].Type
			work += int(math.Sqrt(float64(sizes[len(sizes)-1])*float64(sizes[len(sizes)-2])*float64(result.Elements()))) / productsPerByte
			isOneRow = len(result.Dims) > 0 && result.Elements() == result.Dims[len(result.Dims)-1]
		}
	}
	return work, isOneRow
}

// run is a stretch of slices that repeat with a period.
type run struct{ begin, end, period int }

// cuts returns the slices between begin and end before which to cut, in order.
func (l *layers) cuts(begin, end int) []int {
	r := l.longestRun(begin, end)
	if r.period == 0 || sum(l.nodes[r.begin:r.end]) < minWeight {
		return nil
	}
	// Any slice of a layer can be its first. The best is the one before which the least is alive.
	first := r.begin
	for i := r.begin; i < r.begin+r.period && i+2*r.period <= r.end; i++ {
		if l.crossing[i+r.period] < l.crossing[first+r.period] {
			first = i
		}
	}
	count := (r.end - first) / r.period
	launches := count * sum(l.work[first:][:r.period]) / minLinkWork
	// Layers that work on one row are decoding. Such a graph is called for each token, so its launches soon cost
	// more than its compile did.
	if isDecoding := 2*sum(l.oneRow[first:][:r.period]) > r.period; !isDecoding {
		launches = max(launches, minLaunches)
	} else if launches < 2 {
		return nil
	}
	step := max(count/launches, 1) * r.period
	cuts := l.cuts(begin, r.begin)
	for cut := first; cut <= r.end; cut += step {
		cuts = append(cuts, cut)
	}
	return append(cuts, l.cuts(r.end, end)...)
}

// longestRun returns the run of at least two periods in which the most nodes repeat, or the zero run.
func (l *layers) longestRun(begin, end int) (best run) {
	most := 0
	for period := 1; 2*period <= end-begin; period++ {
		start := begin
		for i := begin; i <= end-period; i++ {
			if i < end-period && l.kinds[i] == l.kinds[i+period] {
				continue
			}
			if repeated := sum(l.nodes[start:i]); i-start >= period && repeated > most {
				best, most = run{start, i + period, period}, repeated
			}
			start = i + 1
		}
	}
	return best
}

func sum(items []int) (total int) {
	for _, item := range items {
		total += item
	}
	return total
}
