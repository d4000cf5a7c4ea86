package plan

import (
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
)

// Cost is the TPU compiler's account of one launch of a program.
type Cost struct {
	Code        int `json:"code_bytes"`
	Arguments   int `json:"argument_bytes"`
	Outputs     int `json:"output_bytes"`
	Aliased     int `json:"aliased_bytes"`
	Temporaries int `json:"temporary_bytes"`
	Cycles      int `json:"cycles"`
}

// Compile compiles a module with libtpu for a topology such as "v6e:1x1". It needs no chip.
func Compile(host device.Host, topologyName, module string) (Cost, error) {
	plugin, err := host.LoadPlugin("tpu")
	if err != nil {
		return Cost{}, err
	}
	topology, err := plugin.NewTopology(topologyName)
	if err != nil {
		return Cost{}, fmt.Errorf("libtpu does not know the topology %q (%w): name one such as v6e:1x1 or v5p:2x2x1", topologyName, err)
	}
	defer topology.Destroy()
	compiled, err := topology.Compile(module, device.CompileOptions("tpu"))
	if err != nil {
		return Cost{}, fmt.Errorf("libtpu could not compile a program for %s: %w", topologyName, err)
	}
	cycles, err := estimatedCycles(compiled.Optimized)
	return Cost{compiled.Code, compiled.Arguments, compiled.Outputs, compiled.Aliased, compiled.Temporaries, cycles}, err
}

// Estimate is what a run would cost on one chip.
type Estimate struct {
	LaunchedCycles int `json:"launched_cycles"`
	// PeakBytes covers the code of all programs, and at the worst launch its own memory and all else that is held.
	PeakBytes int `json:"peak_hbm_bytes"`
}

// NewEstimate compiles captured programs, and adds up their launches.
func NewEstimate(host device.Host, topologyName string, programs []Program) (estimate Estimate, err error) {
	costs := make([]Cost, len(programs))
	var compilers errgroup.Group
	compilers.SetLimit(runtime.GOMAXPROCS(0))
	for i, program := range programs {
		compilers.Go(func() (err error) {
			defer fault.Recover(&err)
			costs[i], err = Compile(host, topologyName, program.StableHLO)
			return err
		})
	}
	if err := compilers.Wait(); err != nil {
		return estimate, err
	}
	code := 0
	for i, cost := range costs {
		code += cost.Code
		estimate.LaunchedCycles += programs[i].Launches * cost.Cycles
		estimate.PeakBytes = max(estimate.PeakBytes, programs[i].OtherBytes+cost.Arguments+cost.Outputs-cost.Aliased+cost.Temporaries)
	}
	estimate.PeakBytes += code
	return estimate, nil
}
