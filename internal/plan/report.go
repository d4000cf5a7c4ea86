package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/tpus"
)

// Script is what only Python knows about a run.
type Script struct {
	Command string `json:"command"`
	IsDry   bool   `json:"dry"`
	// Raised says that it ended with an exception.
	Raised bool `json:"raised"`
	// Lines holds "file:line" for each site.
	Lines           []string `json:"lines"`
	ParameterDTypes []string `json:"parameter_dtypes"`
	// Ranks is the size of its process group, or one.
	Ranks int `json:"ranks"`
}

// Finding is something that a line of the script causes.
type Finding struct {
	What  string `json:"what"`
	Where string `json:"where"`
	Count int    `json:"count"`
	// Share is a program's part of the cycles of a step.
	Share float64 `json:"share,omitempty"`
}

// Report is a plan. Its JSON is what `torchtpu plan --json` writes.
type Report struct {
	TPU      string `json:"tpu"`
	Topology string `json:"topology"`
	Ranks    int    `json:"ranks"`
	Command  string `json:"command"`
	IsDry    bool   `json:"dry"`
	Raised   bool   `json:"raised"`
	Steps    int    `json:"steps"`
	Programs int    `json:"programs"`
	Compiles bool   `json:"compiles"`
	Fits     bool   `json:"fits"`
	Estimate
	Memory int   `json:"hbm_bytes"`
	AtPeak Split `json:"peak_split"`
	// WouldFit names the TPUs that have room, if this one has not.
	WouldFit []string `json:"would_fit"`
	// These cover the last step, or the whole run if it took none.
	StepCycles  int     `json:"cycles_per_step"`
	StepSeconds float64 `json:"estimated_seconds_per_step"`
	Timeline    []Split `json:"memory_over_step"`

	ParameterDTypes []string  `json:"parameter_dtypes"`
	MatMulDTypes    []string  `json:"product_dtypes"`
	Failures        []Finding `json:"failures"`
	Costliest       []Finding `json:"costliest"`
	Recompiles      []Finding `json:"recompiles"`
	HostReads       []Finding `json:"host_reads"`
	Fallbacks       []Finding `json:"fallbacks"`
}

// Report compiles the run's programs, and weighs them against a TPU.
func (r *Run) Report(machine host.Host, slice tpus.Slice, script Script, events []explain.Event, progress *Progress) *Report {
	r.compile(machine, slice, progress)
	report := &Report{
		TPU: slice.String(), Topology: slice.Topology(), Ranks: script.Ranks, Command: script.Command, IsDry: script.IsDry,
		Raised: script.Raised, Steps: len(r.steps), Programs: len(r.programs), Memory: slice.Memory, ParameterDTypes: script.ParameterDTypes,
	}
	r.addMemory(report, slice)
	r.addPrograms(report, script)
	report.StepSeconds = float64(report.StepCycles) / slice.Hertz
	for _, event := range events {
		finding := Finding{What: event.Cause, Where: script.Lines[event.Site], Count: event.Count}
		if event.Kind == explain.Read {
			report.HostReads = append(report.HostReads, finding)
		} else if event.Kind == explain.Fallback {
			report.Fallbacks = append(report.Fallbacks, finding)
		}
	}
	return report
}

func (r *Run) addMemory(report *Report, slice tpus.Slice) {
	programs, costs, code := make([]Program, len(r.programs)), make([]Cost, len(r.programs)), 0
	for i, p := range r.programs {
		programs[i], costs[i], code = Program{Launches: p.launches, OtherBytes: p.otherBytes}, p.cost, code+p.cost.Code
	}
	report.Estimate = estimateOf(programs, costs)
	// Parameters take room even if no program ran.
	report.PeakBytes = max(report.PeakBytes, r.parameters)
	report.AtPeak = Split{Parameters: r.parameters}
	begin, end := r.lastStep()
	for i, launch := range r.launches {
		total := code + launch.otherBytes + launch.cost.bytes()
		if total == report.PeakBytes {
			report.AtPeak = r.split(i, total)
		}
		if begin <= i && i < end {
			report.Timeline = append(report.Timeline, r.split(i, total))
		}
	}
	report.Fits = report.PeakBytes <= slice.Memory && !slices.ContainsFunc(r.programs, func(p *collected) bool { return p.isTooLarge })
	for _, g := range tpus.Generations {
		// The least that is rented of a chip with two cores is a host of four.
		rented := g.Slices()[g.Cores-1:]
		i := slices.IndexFunc(rented, func(s tpus.Slice) bool { return s.Ranks() >= report.Ranks })
		if !report.Fits && g.Memory > slice.Memory && g.Memory >= report.PeakBytes && i >= 0 {
			report.WouldFit = append(report.WouldFit, rented[i].String())
		}
	}
}

func (r *Run) addPrograms(report *Report, script Script) {
	begin, end := r.lastStep()
	inStep := map[*collected]int{}
	for _, launch := range r.launches[begin:end] {
		inStep[launch.collected]++
		report.StepCycles += launch.cost.Cycles
	}
	for _, p := range r.programs {
		var lines []string
		for _, site := range p.sites {
			lines = append(lines, script.Lines[site])
		}
		where := strings.Join(lines, ", ")
		if p.err != nil {
			report.Failures = append(report.Failures, Finding{What: p.err.Error(), Where: where, Count: p.launches})
		}
		if cycles := inStep[p] * p.cost.Cycles; cycles > 0 {
			share := float64(cycles) / float64(report.StepCycles)
			report.Costliest = append(report.Costliest, Finding{What: summary(p.Ops()), Where: where, Count: inStep[p], Share: share})
		}
		if p.firstStep >= settlingSteps && p.firstStep < len(r.steps) {
			report.Recompiles = append(report.Recompiles, Finding{What: p.cause, Where: script.Lines[p.site], Count: 1})
		}
		for _, kernel := range p.Kernels {
			for in := range kernel.Func.Walk() {
				if in.Name() != hlo.MatMulName && in.Name() != hlo.ConvolutionName {
					continue
				}
				if name := aten.NameOf(in.Operands()[0].DType); !slices.Contains(report.MatMulDTypes, name) {
					report.MatMulDTypes = append(report.MatMulDTypes, name)
				}
			}
		}
	}
	slices.SortStableFunc(report.Costliest, func(a, b Finding) int { return cmp.Compare(b.Share, a.Share) })
	report.Compiles = report.Failures == nil
}

func summary(ops []string) string {
	const most = 3
	text := strings.ReplaceAll(strings.Join(ops[:min(len(ops), most)], ", "), "aten::", "")
	if len(ops) > most {
		return fmt.Sprintf("%s and %d more", text, len(ops)-most)
	}
	return cmp.Or(text, "copies")
}
