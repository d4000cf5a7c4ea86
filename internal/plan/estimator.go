package plan

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"runtime"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/optimized"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

// These name the two estimators.
const (
	byModel  = "model"
	byLibtpu = "libtpu"
)

// Estimator gives the cost of programs.
type Estimator struct {
	machine host.Host
	name    string
}

// NewEstimator takes libtpu's compiler if that is installed, and else the cost model.
func NewEstimator(machine host.Host) Estimator {
	if machine.HasLibtpu() {
		return Estimator{machine, byLibtpu}
	}
	return Estimator{machine, byModel}
}

// Cost is an estimator's account of one launch of a program. Its cycles leave out collectives.
type Cost struct {
	Code        int    `json:"code_bytes"`
	Arguments   int    `json:"argument_bytes"`
	Outputs     int    `json:"output_bytes"`
	Aliased     int    `json:"aliased_bytes"`
	Temporaries int    `json:"temporary_bytes"`
	Cycles      int    `json:"cycles"`
	Estimator   string `json:"estimator"`
}

// weighed is all that is known of one launch of a program on one slice.
type weighed struct {
	cost.Program
	cycles int
	// sharesSaved holds the part of its time that each lowering of precision would save.
	sharesSaved map[lowering]float64
	// err is the compiler's refusal, and isTooLarge says that it was for lack of memory.
	err        error
	isTooLarge bool
}

// own returns the memory that a launch needs for itself, without its code.
func (w weighed) own() cost.Bytes {
	return w.Temporaries.Plus(cost.Exactly(w.Arguments + w.Outputs - w.Aliased))
}

func modelled(main *stablehlo.Block, slice tpus.Slice) weighed {
	p := cost.Of(main, slice)
	return weighed{Program: p, cycles: int(math.Round((p.Seconds.Compute + p.Seconds.Memory) * slice.Hertz))}
}

var excessTemporaries = regexp.MustCompile(`HLO temporaries \(([\d.]+[KMGT])\)`)

// compiled puts libtpu's figures in the place of the model's. Those stay where it gives none: for collectives, for the
// share of each op, and for a program that it refuses.
func (e Estimator) compiled(w weighed, topology string, program Program) weighed {
	var result pjrt.Compiled
	var cycles int
	plugin, err := e.machine.LoadPlugin("tpu")
	if err == nil {
		source := compile.Source{Text: program.StableHLO, Options: compile.Options(tpu.Target.Flags, program.Options, program.Devices)}
		source.Options.TuplesArguments = program.TuplesArguments
		result, err = compile.ForTopology(plugin, topology, source)
	}
	if err == nil {
		cycles, err = optimized.EstimatedCycles(result.Optimized)
	}
	if status := (*pjrt.Error)(nil); errors.As(err, &status) && status.OutOfMemory {
		w.isTooLarge = true
		if match := excessTemporaries.FindStringSubmatch(status.Message); match != nil {
			bytes, _ := humanize.ParseBytes(match[1] + "iB")
			w.Temporaries = cost.Exactly(int(bytes))
		}
	}
	if w.err = err; err != nil {
		return w
	}
	if cycles > 0 && w.cycles > 0 {
		ratio := float64(cycles) / float64(w.cycles)
		w.Seconds.Compute, w.Seconds.Memory = ratio*w.Seconds.Compute, ratio*w.Seconds.Memory
	}
	w.Arguments, w.Outputs, w.Aliased, w.cycles = result.Arguments, result.Outputs, result.Aliased, cycles
	w.Code, w.Temporaries = cost.Exactly(result.Code), cost.Exactly(result.Temporaries)
	return w
}

// weigh gives the cost of a program's text on a slice or a topology. libtpu may know topologies that we do not.
func (e Estimator) weigh(topology string, program Program) (_ weighed, err error) {
	defer fault.Recover(&err)
	slice, err := tpus.Parse(topology)
	if err == nil {
		if program.StableHLO, err = program.TextFor(topology); err != nil {
			return weighed{}, err
		}
	}
	if e.name == byLibtpu {
		if err == nil {
			topology = slice.Topology()
		}
		w := e.compiled(weighed{}, topology, program)
		return w, w.err
	}
	if err != nil {
		return weighed{}, fmt.Errorf("%w, and a topology is written as v6e:1x1 or v5p:2x2x1", err)
	}
	main, hasMain := stablehlo.Read(program.StableHLO)
	if !hasMain {
		return weighed{}, errors.New("the program is not the text of a StableHLO module with a function called main")
	}
	for _, finding := range tpu.Check(main, program.TuplesArguments) {
		if finding.IsRefusal {
			return weighed{}, fmt.Errorf("a program would not compile for %s: %v", topology, finding)
		}
	}
	return modelled(main, slice), nil
}

// Compile gives the cost of a program on a topology such as "v6e:1x1". It needs no chip.
func (e Estimator) Compile(topology string, program Program) (Cost, error) {
	w, err := e.weigh(topology, program)
	return Cost{w.Code.Likely, w.Arguments, w.Outputs, w.Aliased, w.Temporaries.Likely, w.cycles, e.name}, err
}

// inParallel runs some work for each index below count, on every core.
func inParallel(count int, run func(i int) error) error {
	var workers errgroup.Group
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for i := range count {
		workers.Go(func() (err error) {
			defer fault.Recover(&err)
			return run(i)
		})
	}
	return workers.Wait()
}

// Estimate is what a run would cost on one device.
type Estimate struct {
	LaunchedCycles int `json:"launched_cycles"`
	// PeakBytes covers the code of all programs, and at the worst launch its own memory and all else that is held.
	PeakBytes int    `json:"peak_hbm_bytes"`
	PeakRange [2]int `json:"peak_hbm_range"`
	Estimator string `json:"estimator"`
}

func (e *Estimate) setPeak(peak cost.Bytes) {
	e.PeakBytes, e.PeakRange = peak.Likely, [2]int{peak.Low, peak.High}
}

// Estimate adds up the launches of collected programs.
func (e Estimator) Estimate(topology string, programs []Program) (Estimate, error) {
	costs := make([]weighed, len(programs))
	err := inParallel(len(programs), func(i int) (err error) {
		costs[i], err = e.weigh(topology, programs[i])
		return err
	})
	estimate := Estimate{Estimator: e.name}
	var code, peak cost.Bytes
	for i, w := range costs {
		estimate.LaunchedCycles += programs[i].Launches * w.cycles
		code, peak = code.Plus(w.Code), peak.Max(w.own().Plus(cost.Exactly(programs[i].OtherBytes)))
	}
	estimate.setPeak(peak.Plus(code))
	return estimate, err
}
