// Package plan compiles programs for a TPU that is not there.
package plan

import (
	"fmt"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
)

// Collector gathers distinct programs, in the order of their first launch.
type Collector struct {
	programs []*graph.Program
	seen     map[string]bool
}

// Add notes one launch of a program.
func (c *Collector) Add(program *graph.Program) {
	if key := string(program.Key()); !c.seen[key] {
		if c.seen == nil {
			c.seen = map[string]bool{}
		}
		c.seen[key], c.programs = true, append(c.programs, program)
	}
}

// Program is a program as users see it.
type Program struct {
	StableHLO string `json:"stablehlo"`
	// Rules names the Go rules that it was built from.
	Rules []string `json:"rules"`
}

// Programs renders what has been collected.
func (c *Collector) Programs() ([]Program, error) {
	programs := make([]Program, len(c.programs))
	for i, program := range c.programs {
		text, err := program.Module()
		if err != nil {
			return nil, err
		}
		programs[i] = Program{text, program.Rules()}
	}
	return programs, nil
}

// Memory is the TPU compiler's account of one program's HBM.
type Memory struct {
	Code        int `json:"code_bytes"`
	Arguments   int `json:"argument_bytes"`
	Outputs     int `json:"output_bytes"`
	Aliased     int `json:"aliased_bytes"`
	Temporaries int `json:"temporary_bytes"`
}

// Compile compiles a module with libtpu for a topology such as "v6e:1x1". It needs no chip.
func Compile(host device.Host, topologyName, module string) (Memory, error) {
	plugin, err := host.LoadPlugin("tpu")
	if err != nil {
		return Memory{}, err
	}
	topology, err := plugin.NewTopology(topologyName)
	if err != nil {
		return Memory{}, fmt.Errorf("libtpu does not know the topology %q (%w): name one such as v6e:1x1 or v5p:2x2x1", topologyName, err)
	}
	defer topology.Destroy()
	memory, err := topology.Compile(module, device.CompileOptions("tpu"))
	if err != nil {
		return Memory{}, fmt.Errorf("libtpu could not compile a program for %s: %w", topologyName, err)
	}
	return Memory(memory), nil
}
