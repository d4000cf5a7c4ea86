package plan

import (
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
)

// launchOf returns a launch of a chain of ops with the space-separated names, on a vector of four floats.
func launchOf(names string, sites ...int32) (launch *graph.Launch) {
	vector := hlo.Type{DType: hlo.Float32, Dims: []int{4}}
	r := graph.Recorder{Submit: func(l *graph.Launch) { launch = l }}
	x := r.Adopt(vector)
	r.Replace(nil, x)
	for _, name := range strings.Fields(names) {
		b := graph.KernelBuilder{Label: graph.Label{Name: "aten::" + name, Rules: []string{name}}}
		next := &r.Record(b.Kernel(b.Input(graph.Operand, vector).Neg()), []*graph.Value{x}, nil)[0]
		r.Replace(x, next)
		x = next
	}
	r.Flush()
	copy(launch.Sites, sites)
	return launch
}

// holding sets the memory that other tensors take during a launch.
func holding(bytes int, launch *graph.Launch) *graph.Launch {
	launch.OtherBytes = bytes
	return launch
}

func TestACollectorKeepsEachProgramOnceInTheOrderOfItsFirstLaunch(t *testing.T) {
	var c Collector
	c.Add(holding(10, launchOf("sin cos")))
	c.Add(holding(5, launchOf("exp")))
	c.Add(holding(30, launchOf("sin cos")))
	c.Add(holding(20, launchOf("sin cos")))
	programs, err := c.Programs(host.Host{})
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
