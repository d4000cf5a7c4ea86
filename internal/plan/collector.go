// Package plan says what a script would need of a TPU that is not there, by the cost model or by libtpu's compiler.
package plan

import (
	"crypto/sha256"
	"strings"
	"sync"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/platforms"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

// Collector gathers distinct programs, in the order of their first launch.
type Collector struct {
	programs []*collected
	byKey    map[string]*collected
}

type collected struct {
	*program.Program
	launches int
	starts   schedule.Starts
	// otherBytes is the most memory that was held, during a launch, by values other than its inputs.
	otherBytes int

	// A Run notes where the program came from. sites has one for each kernel, at its latest launch.
	firstStep, site int
	sites           []int32
	cause           string
}

// Add notes one launch of a program. A merged one takes the place of its parts.
func (c *Collector) Add(launch *outcome.Launch) *collected {
	key := string(launch.Program.Key())
	if c.byKey == nil {
		c.byKey = map[string]*collected{}
	}
	for _, part := range launch.Parts {
		if p := c.byKey[string(part.Program.Key())]; p != nil {
			p.launches--
		}
	}
	p := c.byKey[key]
	if p == nil {
		p = &collected{Program: launch.Program}
		c.byKey[key], c.programs = p, append(c.programs, p)
	}
	p.starts.Note(launch.Program, launch.Numbers)
	p.launches, p.otherBytes = p.launches+1, max(p.otherBytes, launch.OtherBytes)
	return p
}

// Program is a program as users see it.
type Program struct {
	StableHLO string `json:"stablehlo"`
	// Rules names the Go rules that it was built from, and PaddedRules those of them that are padded.
	Rules       []string `json:"rules"`
	PaddedRules []string `json:"padded_rules"`
	Launches    int      `json:"launches"`
	OtherBytes  int      `json:"other_bytes"`
	// Devices is set for a program with collectives, and Options for one with the user's.
	Devices         []int             `json:"devices"`
	Options         map[string]string `json:"options"`
	TuplesArguments bool              `json:"tuples_arguments"`
}

// A Program has the text for the host's generation, and no more. So those with JAX's kernels, whose tiles depend on the
// generation, are kept here under a hash of that text.
var withKernels = struct {
	sync.Mutex
	memo.Table[func(*tpus.Generation) (Program, error)]
}{Table: memo.New[func(*tpus.Generation) (Program, error)](1<<12, nil)}

func (p Program) digest() []byte {
	digest := sha256.Sum256([]byte(p.StableHLO))
	return digest[:]
}

// TextFor returns the program as a TPU would get it, given a generation, a slice or a topology.
func (p Program) TextFor(name string) (string, error) {
	chip, err := tpus.GenerationOf(name)
	if err != nil {
		return "", err
	}
	withKernels.Lock()
	render, differs := withKernels.Get(p.digest())
	withKernels.Unlock()
	if differs {
		p, err = render(chip)
	}
	return p.StableHLO, err
}

// CheckFor lists what such a TPU would refuse, or would run badly.
func (p Program) CheckFor(name string) ([]string, error) {
	text, err := p.TextFor(name)
	main, _ := stablehlo.Read(text)
	findings := []string{}
	for _, finding := range tpu.Check(main, p.TuplesArguments) {
		findings = append(findings, finding.String())
	}
	return findings, err
}

// render gives the text of the collected program, or of a variant of it with other scopes.
func (p *collected) render(t target.Target, variant *program.Program) (Program, error) {
	pinned := p.starts.Pinned(*variant)
	source, err := compile.Lower(pinned, t, false)
	if err != nil {
		// So would a compile go on, if JAX could not export a kernel.
		source, err = compile.Lower(pinned, t.WithoutJAX(), false)
	}
	return Program{source.Text, p.Rules(false), p.Rules(true), p.launches, p.otherBytes, p.Devices(), p.Options, source.Options.TuplesArguments}, err
}

// Programs renders what has been collected, for the target of a platform.
func (c *Collector) Programs(machine host.Host, platform string) (programs []Program, err error) {
	settings, err := compile.SettingsOf(machine)
	if err != nil {
		return nil, err
	}
	programs = []Program{}
	for _, p := range c.programs {
		if p.launches <= 0 {
			continue
		}
		render := func(chip *tpus.Generation) (Program, error) {
			return p.render(settings.PlannedTarget(platforms.TargetOf(platform), chip), p.Program)
		}
		rendered, err := render(machine.Chip())
		if err != nil {
			return nil, err
		}
		if strings.Contains(rendered.StableHLO, "needed_flops") {
			withKernels.Lock()
			withKernels.Put(rendered.digest(), render)
			withKernels.Unlock()
		}
		programs = append(programs, rendered)
	}
	return programs, nil
}

// Len returns the number of distinct programs.
func (c *Collector) Len() int { return len(c.programs) }
