package plan

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/cost"
)

// timeMargin is the factor between an estimated time and each end of its range. docs/cost-model.md shows how often
// published times lie within it.
const timeMargin = 1.5

// StepTime is what a report says of the time of a step.
type StepTime struct {
	// StepCycles leaves out collectives and the host, and StepSeconds does not.
	StepCycles  int        `json:"cycles_per_step"`
	StepSeconds float64    `json:"estimated_seconds_per_step"`
	StepRange   [2]float64 `json:"seconds_per_step_range"`
	BoundBy     string     `json:"bound_by"`
	ByKind      TimeByKind `json:"seconds_by_kind"`
	FLOPs       float64    `json:"flops_per_step"`
	// RecomputedFLOPs is the part of those that is done a second time, which ShareOfPeak leaves out.
	RecomputedFLOPs float64 `json:"recomputed_flops_per_step"`
	ShareOfPeak     float64 `json:"share_of_peak_flops"`
	// LowerPrecisions is empty if float32 matmuls and convolutions cost the step next to nothing.
	LowerPrecisions list[Saving] `json:"lower_precisions"`
	// These are left out unless the slice was given a price.
	Price        float64    `json:"dollars_per_hour,omitzero"`
	Dollars      float64    `json:"dollars_per_1000_steps,omitzero"`
	DollarsRange [2]float64 `json:"dollars_per_1000_steps_range,omitzero"`
}

// TimeByKind holds the device's time by what bounds it, and the host's, which passes meanwhile.
type TimeByKind struct {
	cost.Seconds
	// Host is zero if it could not be measured.
	Host float64 `json:"host"`
}

func (t TimeByKind) bound() string {
	switch most := max(t.Compute, t.Memory, t.Links); {
	case t.Host > t.Total():
		return "host"
	case most == t.Compute:
		return "compute"
	case most == t.Memory:
		return "memory"
	}
	return "links"
}

// hostSeconds returns the least time of any step but the first, which builds the model. The others may still pay for
// what a loop does only once.
func (s Script) hostSeconds() float64 {
	if len(s.HostSeconds) < 2 {
		return 0
	}
	return slices.Min(s.HostSeconds[1:])
}

func (w weighing) addTime(report *Report, price float64) {
	t, lines, launches := &report.StepTime, newByLine(), map[*collected]int{}
	begin, end := w.lastStep()
	for _, launch := range w.launches[begin:end] {
		c := w.costs[launch.collected]
		launches[launch.collected]++
		t.StepCycles, t.FLOPs, t.ByKind.Seconds = t.StepCycles+c.cycles, t.FLOPs+c.FLOPs, t.ByKind.Plus(c.Seconds, 1)
		modelled := 0.0
		for _, share := range c.Shares {
			modelled += share.Seconds.Total()
		}
		for _, share := range c.Shares {
			site, op := launch.cause(share.Origin)
			if usual, isRecomputing := w.Recomputing[site]; isRecomputing {
				site, t.RecomputedFLOPs = usual, t.RecomputedFLOPs+share.FLOPs
			}
			if seconds := share.Seconds.Total(); seconds > 0 {
				lines.add(site, op, seconds/modelled*c.Seconds.Total())
			}
		}
	}
	for _, b := range w.blocks {
		if again, isDropped := w.dropped[b]; isDropped && begin <= b.born && b.born < end {
			t.FLOPs, t.RecomputedFLOPs, t.ByKind.Seconds = t.FLOPs+again.flops, t.RecomputedFLOPs+again.flops, t.ByKind.Plus(again.Seconds, 1)
			lines.add(b.site, b.op, again.Total())
			report.RecomputedBytes += b.Bytes()
		}
	}
	onDevice := t.ByKind.Total()
	t.ByKind.Host = w.hostSeconds()
	t.StepSeconds, t.BoundBy = max(onDevice, t.ByKind.Host), t.ByKind.bound()
	t.LowerPrecisions = w.savings(t.ByKind)
	// No step is faster than its matmuls at the chip's nominal speed.
	floor := min(t.FLOPs/w.slice.FLOPs, t.StepSeconds)
	t.StepRange = [2]float64{max(t.StepSeconds/timeMargin, floor), t.StepSeconds * timeMargin}
	if t.StepSeconds > 0 {
		t.ShareOfPeak = (t.FLOPs - t.RecomputedFLOPs) / t.StepSeconds / w.slice.FLOPs
	}
	perSecond := price * 1000 / 3600
	t.Price, t.Dollars, t.DollarsRange = price, perSecond*t.StepSeconds, [2]float64{perSecond * t.StepRange[0], perSecond * t.StepRange[1]}

	report.SlowestLines = lines.findings(w.Lines, onDevice)
	for _, p := range w.programs {
		if seconds := float64(launches[p]) * w.costs[p].Seconds.Total(); seconds > 0 {
			report.Costliest = append(report.Costliest, Finding{What: summary(p.Ops()), Where: w.where(p), Count: launches[p], Share: seconds / onDevice})
		}
	}
	slices.SortStableFunc(report.Costliest, func(a, b Finding) int { return cmp.Compare(b.Share, a.Share) })
}
