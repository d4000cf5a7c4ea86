package plan

import (
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// launchOf returns a launch of a chain of ops with the space-separated names, on a vector of four floats.
func launchOf(names string, sites ...int32) *outcome.Launch {
	vector := hlo.Type{DType: hlo.Float32, Dims: []int{4}}
	g, part := program.Graph{Types: []hlo.Type{vector}}, program.Part{}
	for i, name := range strings.Fields(names) {
		b := kernel.Builder{Label: kernel.Label{Name: "aten::" + name, Rules: []string{name}}}
		g.Add(program.Call{Kernel: b.Kernel(b.Input(kernel.Operand, vector).Neg())}, []program.ID{program.ID(i)})
		part.Nodes, part.Outputs = append(part.Nodes, i), []program.ID{program.ID(i + 1)}
	}
	_ = new(program.Maker).Make(&g, &part)
	part.Program.Donations = []program.Donation{{}}
	launch := &outcome.Launch{Program: part.Program, Exact: part.Program, Sites: make([]int32, len(part.Nodes))}
	launch.Inputs, launch.Outputs = []*tape.Cell{{Type: vector}}, []*tape.Cell{{Type: vector}}
	copy(launch.Sites, sites)
	return launch
}

// holding sets the memory that other tensors take during a launch.
func holding(bytes int, launch *outcome.Launch) *outcome.Launch {
	launch.OtherBytes = bytes
	return launch
}

func TestACollectorKeepsEachProgramOnceInTheOrderOfItsFirstLaunch(t *testing.T) {
	var c Collector
	c.Add(holding(10, launchOf("sin cos")))
	c.Add(holding(5, launchOf("exp")))
	c.Add(holding(30, launchOf("sin cos")))
	c.Add(holding(20, launchOf("sin cos")))
	programs, err := c.Programs(host.Host{}, "tpu")
	if err != nil || len(programs) != 2 || c.Len() != 2 {
		t.Fatalf("got %d programs and the error %v", len(programs), err)
	}
	for i, want := range []Program{
		{Rules: []string{"cos", "sin"}, Launches: 3, OtherBytes: 30},
		{Rules: []string{"exp"}, Launches: 1, OtherBytes: 5},
	} {
		got := programs[i]
		if !slices.Equal(got.Rules, want.Rules) || got.Launches != want.Launches || got.OtherBytes != want.OtherBytes {
			t.Errorf("got %+v, want %+v", got, want)
		}
		if !strings.Contains(got.StableHLO, "stablehlo.negate") {
			t.Errorf("program %d lacks its op:\n%s", i, got.StableHLO)
		}
	}
}

func TestProgramsThatDifferOnlyInTheirOptionsAreKeptApart(t *testing.T) {
	var c Collector
	tuned := launchOf("sin")
	tuned.Program.Options = map[string]string{"xla_option": "1"}
	c.Add(launchOf("sin"))
	c.Add(tuned)
	if c.Len() != 2 {
		t.Errorf("got %d programs", c.Len())
	}
}
