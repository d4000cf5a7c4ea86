// Package plan compiles programs for a TPU that is not there.
package plan

import "torchtpu-go/internal/graph"

// Collector gathers distinct programs, in the order of their first launch.
type Collector struct {
	programs []*collected
	byKey    map[string]*collected
}

type collected struct {
	*graph.Program
	launches int
	// otherBytes is the most memory that was held, during a launch, by values other than its inputs.
	otherBytes int
}

// Add notes one launch of a program.
func (c *Collector) Add(launch *graph.Launch) {
	key := string(launch.Program.Key())
	if c.byKey == nil {
		c.byKey = map[string]*collected{}
	}
	p := c.byKey[key]
	if p == nil {
		p = &collected{Program: launch.Program}
		c.byKey[key], c.programs = p, append(c.programs, p)
	}
	p.launches, p.otherBytes = p.launches+1, max(p.otherBytes, launch.OtherBytes)
}

// Program is a program as users see it.
type Program struct {
	StableHLO string `json:"stablehlo"`
	// Rules names the Go rules that it was built from, and PaddedRules those of them that are padded.
	Rules       []string `json:"rules"`
	PaddedRules []string `json:"padded_rules"`
	Launches    int      `json:"launches"`
	OtherBytes  int      `json:"other_bytes"`
}

// Programs renders what has been collected.
func (c *Collector) Programs() ([]Program, error) {
	programs := make([]Program, len(c.programs))
	for i, p := range c.programs {
		text, err := p.Module("tpu")
		if err != nil {
			return nil, err
		}
		programs[i] = Program{text, p.Rules(false), p.Rules(true), p.launches, p.otherBytes}
	}
	return programs, nil
}
