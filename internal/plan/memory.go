package plan

import (
	"math"
	"slices"

	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/tpus"
)

// Split divides the memory at one launch by what it holds.
type Split struct {
	Parameters int `json:"parameters"`
	Gradients  int `json:"gradients"`
	State      int `json:"optimizer_state"`
	Rest       int `json:"rest"`
}

func (s Split) Total() int { return s.Parameters + s.Gradients + s.State + s.Rest }

// footprint is the memory of a run at each of its moments. Those are its launches, and then its end.
type footprint struct {
	weighing
	// bytes holds the tiled size of each block of the ledger.
	bytes []int
	code  cost.Bytes
}

func (w weighing) footprint() (f footprint) {
	f.weighing = w
	for _, b := range w.blocks {
		f.bytes = append(f.bytes, cost.TiledBytes(stablehlo.Type{DType: b.DType.String(), Dims: b.Dims}, w.slice.Generation))
	}
	for _, c := range w.costs {
		f.code = f.code.Plus(c.Code)
	}
	return f
}

func (f footprint) deviceAt(moment int) int {
	if moment < len(f.launches) {
		return f.launches[moment].device
	}
	return 0
}

// held returns the memory of the tensors at each moment, on the device of that moment. Each block counts by its weight.
func (f footprint) held(weight func(*block) float64) []int {
	changes := make([][]int, max(f.devices, 1))
	for device := range changes {
		changes[device] = make([]int, len(f.launches)+2)
	}
	for i, b := range f.blocks {
		if begin, end := f.span(b); begin < end {
			bytes := int(weight(b) * float64(f.bytes[i]))
			changes[b.device][begin] += bytes
			changes[b.device][end] -= bytes
			if _, isDropped := f.dropped[b]; isDropped {
				changes[b.device][begin+1] -= bytes
				changes[b.device][b.firstUse] += bytes
			}
		}
	}
	held, sums := make([]int, len(f.launches)+1), make([]int, len(changes))
	for moment := range held {
		for device := range sums {
			sums[device] += changes[device][moment]
		}
		held[moment] = sums[f.deviceAt(moment)]
	}
	return held
}

func whole(*block) float64 { return 1 }

func counted(counts bool) float64 {
	if counts {
		return 1
	}
	return 0
}

// temporaries returns what the launch of a moment needs beside its tensors.
func (f footprint) temporaries(moment int) cost.Bytes {
	if moment == len(f.launches) {
		return cost.Bytes{}
	}
	return f.costs[f.launches[moment].collected].Temporaries
}

// peak returns the most memory that is needed, and the moment at which the likely figure is.
func (f footprint) peak(held []int) (peak cost.Bytes, at int) {
	for moment, bytes := range held {
		total := f.temporaries(moment).Plus(f.code).Plus(cost.Exactly(bytes))
		if total.Likely > peak.Likely {
			at = moment
		}
		peak = peak.Max(total)
	}
	return peak, at
}

// liveAt visits the blocks that are held at a moment.
func (f footprint) liveAt(moment int, visit func(b *block, bytes int)) {
	for i, b := range f.blocks {
		if _, isDropped := f.dropped[b]; isDropped && b.born < moment && moment < b.firstUse {
			continue
		}
		if begin, end := f.span(b); begin <= moment && moment < end && b.device == f.deviceAt(moment) {
			visit(b, f.bytes[i])
		}
	}
}

func (w weighing) addMemory(report *Report) {
	f := w.footprint()
	var byRole [optimizerState + 1][]int
	for r := range byRole {
		byRole[r] = f.held(func(b *block) float64 { return counted(b.role == role(r)) })
	}
	split := func(moment int) Split {
		rest := byRole[noRole][moment] + f.temporaries(moment).Likely + f.code.Likely
		return Split{byRole[parameter][moment], byRole[gradient][moment], byRole[optimizerState][moment], rest}
	}
	peak, at := f.peak(f.held(whole))
	report.setPeak(peak)
	report.AtPeak, report.LargestLines = split(at), f.largestLines(at, peak.Likely)
	for moment, end := w.lastStep(); moment < end; moment++ {
		report.Timeline = append(report.Timeline, split(moment))
	}
	report.Fits = peak.High <= w.slice.Memory && !slices.ContainsFunc(w.programs, func(p *collected) bool { return w.costs[p].isTooLarge })
	if report.Fits {
		return
	}
	for _, g := range tpus.Generations {
		i := slices.IndexFunc(g.Rented(), func(s tpus.Slice) bool { return s.Ranks() >= report.Ranks })
		if g.Memory > w.slice.Memory && g.Memory >= peak.High && i >= 0 {
			report.WouldFit = append(report.WouldFit, g.Rented()[i].String())
		}
	}
	report.Advice = f.advice(report, at)
}

var roleNames = [...]string{parameter: "parameters", gradient: "gradients", optimizerState: "optimizer state"}

func (f footprint) largestLines(moment, total int) []Finding {
	lines := newByLine()
	f.liveAt(moment, func(b *block, bytes int) {
		if b.role == noRole {
			lines.add(b.site, b.op, float64(bytes))
		} else {
			lines.add(b.site, roleNames[b.role], float64(bytes))
		}
	})
	if moment < len(f.launches) {
		launch, modelled := f.launches[moment], 0
		shares := f.costs[launch.collected].Shares
		for _, share := range shares {
			modelled += share.Bytes
		}
		for _, share := range shares {
			site, op := launch.cause(share.Origin)
			lines.add(site, op, float64(share.Bytes)/float64(max(modelled, 1))*float64(f.temporaries(moment).Likely))
		}
	}
	findings := lines.findings(f.Lines, float64(total))
	for i := range findings {
		findings[i].Bytes = int(math.Round(findings[i].Share * float64(total)))
	}
	return findings
}
