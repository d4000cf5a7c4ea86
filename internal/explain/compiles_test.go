package explain

import (
	"strings"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
)

func floats(dims ...int) hlo.Type { return hlo.Type{DType: hlo.Float32, Dims: dims} }

// kernel returns a kernel that applies a formula to the first of its operands.
func kernelOf(name string, formula func(hlo.Value) hlo.Value, operands ...hlo.Type) *kernel.Kernel {
	b := kernel.Builder{Label: kernel.Label{Name: name}}
	var inputs []hlo.Value
	for _, t := range operands {
		inputs = append(inputs, b.Input(kernel.Operand, t))
	}
	return b.Kernel(formula(inputs[0]))
}

// ops returns a kernel on vectors of one size for each of the space-separated names.
func ops(size int, names string) (kernels []*kernel.Kernel) {
	for _, name := range strings.Fields(names) {
		kernels = append(kernels, kernelOf(name, hlo.Value.Neg, floats(size)))
	}
	return kernels
}

// launchOf records each kernel on inputs of its own, and keeps every result. The sites count from one.
func launchOf(kernels ...*kernel.Kernel) *outcome.Launch {
	var g program.Graph
	var part program.Part
	var sites []int32
	for i, k := range kernels {
		var operands []program.ID
		for _, t := range k.Params {
			operands, g.Types = append(operands, program.ID(len(g.Types))), append(g.Types, t)
		}
		g.Add(program.Call{Kernel: k}, operands)
		part.Nodes, part.Outputs, sites = append(part.Nodes, i), append(part.Outputs, g.Nodes[i].First), append(sites, int32(i+1))
	}
	_ = new(program.Maker).Make(&g, &part)
	return &outcome.Launch{Program: part.Program, Exact: part.Program, Sites: sites}
}

func historyOf(launches ...*outcome.Launch) *Compiles {
	h := NewCompiles()
	for _, launch := range launches {
		h.Add(launch, true, 0)
	}
	return h
}

func TestTheCauseOfACompileIsItsFirstDifferenceFromAKnownProgram(t *testing.T) {
	vector := floats(4)
	plus := func(constant int) func(hlo.Value) hlo.Value {
		return func(x hlo.Value) hlo.Value { return x.Add(constant) }
	}
	a, b, c := ops(4, "a")[0], kernelOf("b", plus(1), vector), ops(4, "c")[0]
	h := historyOf(launchOf(a, b, c))
	for _, test := range []struct {
		kernels []*kernel.Kernel
		site    int
		cause   string
	}{
		{ops(4, "x y x"), 1, "first run of x, y"},
		{ops(4, "a w x y z"), 1, "first run of a, w, x, y and more"},
		{ops(4, "a b x"), 3, "it runs x where a known program runs c"},
		{ops(4, "a x y b c"), 2, "it runs x where a known program runs b"},
		{ops(4, "a b c x"), 4, "it goes on after a known program's end, with x"},
		{ops(4, "a b"), 2, "it ends where a known program goes on, with c"},
		{[]*kernel.Kernel{a, kernelOf("b", plus(1), floats(2, 3)), c}, 2, "an input of b changed from f32[4] to f32[2, 3]"},
		{[]*kernel.Kernel{a, kernelOf("b", plus(1), vector, vector), c}, 2, "the number of tensors for b changed from 1 to 2"},
		{[]*kernel.Kernel{a, kernelOf("b", hlo.Value.IsNaN, vector), c}, 2, "the result of b changed from f32[4] to i1[4]"},
		{[]*kernel.Kernel{a, kernelOf("b", plus(2), vector), c}, 2, "b has another value for an argument that is part of the program"},
		{[]*kernel.Kernel{a, b, c}, 3, "it has a known program's ops and sizes, with other padding or other updates in place"},
	} {
		if site, cause := h.Cause(launchOf(test.kernels...)); site != test.site || cause != test.cause {
			t.Errorf("got %q at site %d, want %q at site %d", cause, site, test.cause, test.site)
		}
	}
}

func TestAProgramIsComparedWithTheMostSimilarAndNotTheLatest(t *testing.T) {
	similar := launchOf(append(ops(4, "a b"), ops(5, "c")...)...)
	h := historyOf(similar, launchOf(ops(6, "a b c")...), launchOf(ops(4, "a b x")...))
	if _, cause := h.Cause(launchOf(ops(4, "a b c")...)); cause != "an input of c changed from f32[5] to f32[4]" {
		t.Errorf("got %q", cause)
	}
}

func TestACauseHasTheLaunchsNoteAndTheFirstKnownSite(t *testing.T) {
	launch := launchOf(ops(4, "a b")...)
	launch.Note, launch.Sites = "it is padded", []int32{0, 9}
	if site, cause := NewCompiles().Cause(launch); site != 9 || cause != "first run of a, b; it is padded" {
		t.Errorf("got %q at site %d", cause, site)
	}
}

func TestOnlyTheLatestProgramsAreRemembered(t *testing.T) {
	h, other := historyOf(launchOf(ops(4, "a")...)), launchOf(ops(4, "b")...)
	for range maxKnown {
		h.Add(other, true, 0)
	}
	if _, cause := h.Cause(launchOf(ops(5, "a")...)); cause != "first run of a" {
		t.Errorf("got %q", cause)
	}
}

func TestALoopThatKeepsCompilingIsWarnedOfOnce(t *testing.T) {
	h := NewCompiles()
	for step := 1; step <= 40; step++ {
		warning := h.Add(launchOf(ops(step, "a b")...), true, step)
		if (warning != "") != (step == 16) {
			t.Fatalf("step %d gave the warning %q", step, warning)
		}
		if step == 16 && !strings.Contains(warning, "last cause: an input of a changed from f32[15] to f32[16]") {
			t.Errorf("the warning lacks the cause: %s", warning)
		}
	}
}

func TestOtherCompilesAreNotWarnedOf(t *testing.T) {
	for name, add := range map[string]func(h *Compiles, i int) string{
		"one step in five": func(h *Compiles, i int) string { return h.Add(launchOf(ops(1+i/5, "a")...), i%5 == 0, i) },
		"all in one step":  func(h *Compiles, i int) string { return h.Add(launchOf(ops(i, "a")...), true, 1) },
		"new ops each time": func(h *Compiles, i int) string {
			return h.Add(launchOf(ops(4, strings.Repeat("a", i))...), true, i)
		},
	} {
		h := NewCompiles()
		for i := 1; i <= 500; i++ {
			if warning := add(h, i); warning != "" {
				t.Fatalf("%s: launch %d gave the warning %q", name, i, warning)
			}
		}
	}
}
