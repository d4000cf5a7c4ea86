package schedule

import (
	"math"
	"slices"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
)

// Eager work is cut as it arrives, but a trace or a capture is known whole, so its layers can be found exactly. It is first
// sliced before each matmul or convolution. A run of layers is then a stretch in which the slices repeat.
//
// A cut costs a launch, and the values that cross it. It gains that the layers on both sides compile once.

// These were measured on the CPU backend, with the compiled GPT step and SmolLM2 token of the benchmarks.
const (
	// Work is counted in bytes read, and this is about a hundred times launchWork. Lighter layers share a launch.
	minLinkWork = 512 << 20
	// Even the lightest layers are divided among this many launches, which spares most of their compile time.
	minLaunches = 3
	// A capture stays whole if it has fewer kernels and fewer equal layers than these. On the narrow encoder of the
	// benchmarks, XLA takes 0.1 MB to compile each kernel.
	minCutCapture, minCutLayers = 512, 4
	// The layers of any other share a link until that has this many kernels. More made the encoder's replay no faster.
	// A link of more than the second figure would set the peak of its memory.
	minCapturedLink, maxCapturedLink = 16, 112
)

// layers holds a figure for each slice.
type layers struct {
	// kinds is equal for slices that compute the same.
	kinds       []uint64
	nodes, work []int
	// oneRow is 1 for a slice that multiplies a matrix by one row, and else 0.
	oneRow []int
	// crossing counts the values that a cut before the slice would have to store.
	crossing  []int
	isCapture bool
}

func (p *planner) cutIntoLayers() {
	whole, sliced := p.parts, p.slicesOf(p.parts[0])
	p.parts = sliced
	p.makePrograms()
	l, madeIn := layers{oneRow: make([]int, len(sliced)), crossing: make([]int, len(sliced)), isCapture: p.IsCapture}, map[program.ID]int{}
	for i, slice := range p.Launches {
		work, isOneRow := p.workOf(slice.Nodes)
		if isOneRow {
			l.oneRow[i] = 1
		}
		l.kinds, l.nodes, l.work = append(l.kinds, kernel.Hash(string(slice.Program.Key()))), append(l.nodes, len(slice.Nodes)), append(l.work, work)
		for _, input := range slice.Inputs {
			if from, ok := madeIn[input]; ok {
				for between := from + 1; between <= i; between++ {
					l.crossing[between]++
				}
				madeIn[input] = i
			}
		}
		for _, output := range slice.Outputs {
			madeIn[output] = i
		}
	}
	r := longestRun(l.kinds, l.nodes, 0, len(sliced))
	if p.IsCapture && len(whole[0]) < minCutCapture && r.end-r.begin < max(minCutLayers*r.period, 1) {
		sliced = whole
	}
	cuts := l.cuts(0, len(sliced))
	p.parts = nil
	for i, nodes := range sliced {
		last := len(p.parts) - 1
		if last < 0 || slices.Contains(cuts, i) || p.IsCapture && cuts != nil && len(p.parts[last])+len(nodes) > maxCapturedLink {
			p.parts, last = append(p.parts, nil), last+1
		}
		p.parts[last] = append(p.parts[last], nodes...)
	}
	for _, nodes := range p.parts {
		p.Layers = append(p.Layers, nodes[:min(len(nodes), 1)]...)
	}
}

// slicesOf cuts before each heavy op. An optimizer's foreach ops, which come after the last, are sliced by parameter instead.
func (p *planner) slicesOf(nodes []int) [][]int {
	places, count, isEmpty := make([]int, len(nodes)), 1, true
	firstInList, inLists := len(nodes), 0
	for place, i := range nodes {
		k := p.Nodes[i].Kernel
		if p.Kinds[k.Name].IsOnLists {
			firstInList, inLists = min(firstInList, place), inLists+1
		}
		if places[place] = floating; k.OnlyMoves() {
			continue
		}
		if (p.Kinds[k.Name].IsHeavy || k.IsLarge) && !isEmpty {
			count, firstInList, inLists = count+1, len(nodes), 0
		}
		places[place], isEmpty = count-1, false
	}
	switch {
	case inLists < program.MinKernels:
		return p.distribute(nodes, places, count)
	case count == 1:
		return p.connected(nodes)
	}
	return append(p.distribute(nodes[:firstInList], places[:firstInList], count), p.connected(nodes[firstInList:])...)
}

// workOf is a rough measure of the work in a slice. It also says whether that has a matmul of one row.
func (p *planner) workOf(nodes []int) (work int, isOneRow bool) {
	for _, i := range nodes {
		n := &p.Nodes[i]
		if n.Kernel.OnlyMoves() {
			continue
		}
		sizes := make([]int, 0, len(n.Operands))
		for _, operand := range n.Operands {
			work, sizes = work+p.Types[operand].Bytes(), append(sizes, p.Types[operand].Elements())
		}
		if p.Kinds[n.Kernel.Name].IsHeavy && len(sizes) >= 2 && n.End() > n.First {
			// The sizes of a matmul's two factors and its result multiply to the square of its products.
			slices.Sort(sizes)
			result := p.Types[n.First]
			work += int(math.Sqrt(float64(sizes[len(sizes)-1])*float64(sizes[len(sizes)-2])*float64(result.Elements()))) / kernel.ProductsPerByte
			isOneRow = len(result.Dims) > 0 && result.Elements() == result.Dims[len(result.Dims)-1]
		}
	}
	if p.IsDynamic {
		work = 0
	}
	return work, isOneRow
}

// cuts returns the slices between begin and end before which to cut, in order.
func (l *layers) cuts(begin, end int) []int {
	r := longestRun(l.kinds, l.nodes, begin, end)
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
	switch isDecoding := 2*sum(l.oneRow[first:][:r.period]) > r.period; {
	case isDecoding && launches < 2:
		return nil
	case isDecoding:
	case l.isCapture:
		// A capture holds both passes and the optimizer, so a third of it would still take much memory to compile.
		launches = max(launches, count*sum(l.nodes[first:][:r.period])/minCapturedLink, 1)
	default:
		launches = max(launches, minLaunches)
	}
	step := max(count/launches, 1) * r.period
	cuts := l.cuts(begin, r.begin)
	for cut := first; cut <= r.end; cut += step {
		cuts = append(cuts, cut)
	}
	return append(cuts, l.cuts(r.end, end)...)
}

// cutAtLinks makes a program of each layer of a chain, with the views of its inputs and outputs.
func (p *planner) cutAtLinks() {
	nodes := p.parts[0]
	places, count := make([]int, len(nodes)), 0
	for place, i := range nodes {
		if places[place] = floating; !p.Nodes[i].Kernel.IsView() {
			if p.Nodes[i].BeginsProgram || count == 0 {
				count++
			}
			places[place] = count - 1
		}
	}
	p.parts = p.distribute(nodes, places, max(count, 1))
}

// floating is the place of a node that only moves data, and so may go into whichever part suits it.
const floating = -1

// distribute divides nodes among parts, given the part of each one that is not floating. A floating node
// goes with the first node that uses it, so that XLA reads a view in place. If none does, it goes with the
// last node that it uses, so that a result is stored by the program that computes it.
func (p *planner) distribute(nodes, places []int, count int) [][]int {
	madeBy, parts := p.madeBy(nodes), make([][]int, count)
	for i, place := range slices.Backward(places) {
		for _, operand := range p.Nodes[nodes[i]].Operands {
			if from := madeBy[operand]; from >= 0 && place != floating && (places[from] == floating || places[from] > place) {
				places[from] = place
			}
		}
	}
	for i, node := range nodes {
		if places[i] == floating {
			for _, operand := range p.Nodes[node].Operands {
				if from := madeBy[operand]; from >= 0 {
					places[i] = max(places[i], places[from])
				}
			}
		}
		if places[i] == floating {
			places[i] = count - 1
		}
		parts[places[i]] = append(parts[places[i]], node)
	}
	return parts
}
