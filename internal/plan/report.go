package plan

import (
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

// Script is what only Python knows about a run.
type Script struct {
	Command string `json:"command"`
	IsDry   bool   `json:"dry"`
	// Raised says that it ended with an exception.
	Raised bool `json:"raised"`
	// Lines holds "file:line" for each site.
	Lines []string `json:"lines"`
	// Recomputing maps each site at which a checkpoint runs its function again to the line's usual site.
	Recomputing     map[int32]int32 `json:"recomputing"`
	ParameterDTypes []string        `json:"parameter_dtypes"`
	// Ranks is the size of its process group, or one. IsDistributed says that it has such a group.
	Ranks         int  `json:"ranks"`
	IsDistributed bool `json:"distributed"`
	// HostSeconds is the processor time that the script's thread took for each optimizer step.
	HostSeconds []float64 `json:"host_seconds"`
}

// Report is the plan for one slice. Its JSON is what `torchtpu plan --json` writes.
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
	// RecomputedBytes is what the last step drops and computes again in order to fit.
	RecomputedBytes int `json:"recomputed_bytes"`
	// LargestBatch is nil unless the script trains.
	LargestBatch *LargestBatch `json:"largest_batch"`
	// WouldFit names the TPUs that have room, and Advice the changes that would make room, if this one has not.
	WouldFit list[string] `json:"would_fit"`
	Advice   list[Advice] `json:"advice"`
	// These cover the last step, or the whole run if it took none.
	StepTime
	Timeline list[Split] `json:"memory_over_step"`

	ParameterDTypes list[string] `json:"parameter_dtypes"`
	MatMulDTypes    list[string] `json:"product_dtypes"`
	// RecipeFlags are libtpu's, as published recipes set them. The estimates do not count on them.
	RecipeFlags  list[string]  `json:"libtpu_flags"`
	Failures     list[Finding] `json:"failures"`
	Warnings     list[Finding] `json:"warnings"`
	Costliest    list[Finding] `json:"costliest"`
	SlowestLines list[Finding] `json:"slowest_lines"`
	LargestLines list[Finding] `json:"largest_lines"`
	Recompiles   list[Finding] `json:"recompiles"`
	HostReads    list[Finding] `json:"host_reads"`
	Fallbacks    list[Finding] `json:"fallbacks"`
}

// Progress counts the programs of a run that have been weighed.
type Progress struct{ Done, Total atomic.Int64 }

// weighing is a run with the cost of its programs on one slice.
type weighing struct {
	*Run
	Script
	slice tpus.Slice
	costs map[*collected]weighed
	// findings holds what the checker says of each program.
	findings map[*collected][]tpu.Finding
	// dropped holds the blocks that are computed again for their backward pass, with what that costs.
	dropped map[*block]again
}

// Reports weighs the run against each slice of a request that it answers for. A distributed script has other programs
// on another number of ranks, and so must be run again for those.
func (r *Run) Reports(machine host.Host, request Request, script Script, events []explain.Event, progress *Progress) (reports []*Report, err error) {
	defer fault.Recover(&err)
	r.joinMerged()
	candidates := slices.DeleteFunc(slices.Clone(request.Candidates), func(c Candidate) bool { return script.IsDistributed && c.Ranks != script.Ranks })
	progress.Total.Store(int64(len(candidates) * len(r.programs)))
	for _, candidate := range candidates {
		slice, err := tpus.Parse(candidate.Topology)
		if err != nil {
			return nil, err
		}
		w, err := r.weigh(Estimator{machine, request.Estimator}, slice, script, progress)
		if err != nil {
			return nil, err
		}
		reports = append(reports, w.report(request.Estimator, candidate.Price, events))
	}
	return reports, nil
}

func (r *Run) weigh(e Estimator, slice tpus.Slice, script Script, progress *Progress) (weighing, error) {
	costs, findings := make([]weighed, len(r.programs)), make([][]tpu.Finding, len(r.programs))
	settings, err := compile.SettingsOf(e.machine)
	if err != nil {
		return weighing{}, err
	}
	chip := settings.ModelledTarget(slice.Generation)
	if e.name == byLibtpu {
		chip = settings.PlannedTarget(tpu.Target, slice.Generation)
	}
	err = inParallel(len(r.programs), func(i int) error {
		defer progress.Done.Add(1)
		p := r.programs[i]
		program, err := p.render(chip, p.Numbered())
		if err != nil {
			costs[i].err = err
			return nil
		}
		main, _ := stablehlo.Read(program.StableHLO)
		costs[i], findings[i] = modelled(main, slice), tpu.Check(main, program.TuplesArguments)
		costs[i].sharesSaved = sharesSaved(main, slice, costs[i].Seconds.Total())
		if e.name == byLibtpu {
			topology := slice.Slices()[0].Topology()
			if p.Devices() != nil {
				topology = slice.Topology()
			}
			costs[i] = e.compiled(costs[i], topology, program)
		}
		return nil
	})
	w := weighing{r, script, slice, map[*collected]weighed{}, map[*collected][]tpu.Finding{}, nil}
	for i, p := range r.programs {
		w.costs[p], w.findings[p] = costs[i], findings[i]
	}
	return w, err
}

func (w weighing) report(estimator string, price float64, events []explain.Event) *Report {
	report := &Report{
		TPU: w.slice.String(), Topology: w.slice.Topology(), Ranks: w.Ranks, Command: w.Command, IsDry: w.IsDry, Raised: w.Raised,
		Steps: len(w.stepEnds), Programs: len(w.programs), Memory: w.slice.Memory, ParameterDTypes: w.ParameterDTypes,
		Estimate: Estimate{Estimator: estimator},
	}
	w.addPrograms(report)
	w.dropped = w.addRecomputation(report)
	w.addTime(report, price)
	w.addMemory(report)
	for _, event := range events {
		finding := Finding{What: event.Cause, Where: w.Lines[event.Site], Count: event.Count}
		if event.Kind == explain.Read {
			report.HostReads = append(report.HostReads, finding)
		} else if event.Kind == explain.Fallback {
			report.Fallbacks = append(report.Fallbacks, finding)
		}
	}
	return report
}

// cause returns the site and the op behind an origin in the text of a numbered program.
func (l launched) cause(origin string) (site int32, op string) {
	number, op, _ := strings.Cut(origin, "/")
	if position, err := strconv.Atoi(number); err == nil && position < len(l.sites) {
		return l.sites[position], op
	}
	return l.sites[0], origin
}

func (w weighing) addPrograms(report *Report) {
	hasExperts := false
	for _, p := range w.programs {
		report.LaunchedCycles += p.launches * w.costs[p].cycles
		if err := w.costs[p].err; err != nil {
			report.Failures = append(report.Failures, Finding{What: err.Error(), Where: w.where(p), Count: p.launches})
		}
		for _, found := range w.findings[p] {
			site, op := launched{sites: p.sites}.cause(found.Origin)
			finding := Finding{What: op + ": " + found.What, Where: w.Lines[site], Count: p.launches}
			// The compiler, where there is one, has the last word on what it refuses.
			if found.IsRefusal && report.Estimator == byModel {
				report.Failures = merged(report.Failures, finding)
			} else {
				report.Warnings = merged(report.Warnings, finding)
			}
		}
		if p.firstStep >= settlingSteps && p.firstStep < len(w.stepEnds) {
			report.Recompiles = append(report.Recompiles, Finding{What: p.cause, Where: w.Lines[p.site], Count: 1})
		}
		for _, kernel := range p.Kernels {
			for in := range kernel.Func.Walk() {
				hasExperts = hasExperts || in.Name() == hlo.GroupedMatMulName
				if in.Name() != hlo.MatMulName && in.Name() != hlo.ConvolutionName {
					continue
				}
				if name := aten.NameOf(in.Operands()[0].DType); !slices.Contains(report.MatMulDTypes, name) {
					report.MatMulDTypes = append(report.MatMulDTypes, name)
				}
			}
		}
	}
	report.Compiles, report.RecipeFlags = report.Failures == nil, w.slice.RecipeFlags(w.Ranks > 1, hasExperts)
}
