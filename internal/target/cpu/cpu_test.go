package cpu

import (
	"slices"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/tpu"
)

func lowered(t target.Target, dtype hlo.DType, dims []int, build func(x hlo.Value) hlo.Value) *hlo.Func {
	var b hlo.Builder
	f := b.Finish(build(b.Parameter(hlo.Type{DType: dtype, Dims: dims})))
	for _, pass := range t.Passes {
		f = pass.Run(t, f)
	}
	return f
}

func TestTheLibraryReadsTransposedOperandsInPlace(t *testing.T) {
	for library, want := range map[onednn.Library][]string{
		{HasBFloat16: true}: {"stablehlo.custom_call"},
		{}:                  {"stablehlo.convert", "stablehlo.convert", "stablehlo.custom_call"},
	} {
		var names []string
		for in := range lowered(withOneDNN(Target, library, 2), hlo.BFloat16, []int{8, 128, 256}, func(x hlo.Value) hlo.Value {
			heads := x.Reshape(8, 128, 4, 64).Transpose(0, 2, 1, 3)
			return heads.MatMul(heads.Transpose(0, 1, 3, 2))
		}).Walk() {
			names = append(names, in.Name())
		}
		if !slices.Equal(names, want) {
			t.Errorf("with %+v the program is %v", library, names)
		}
	}
}

func TestEffortFollowsTheWorkOfCompiledCode(t *testing.T) {
	tuned := withOneDNN(Target, onednn.Library{}, 2)
	tanh, gram := hlo.Value.Tanh, func(x hlo.Value) hlo.Value { return x.MatMul(x) }
	row := func(x hlo.Value) hlo.Value { return x.At(0, 3).Tanh() }
	for name, c := range map[string]struct {
		target  target.Target
		side    int
		build   func(hlo.Value) hlo.Value
		isQuick bool
	}{
		"a small array":           {tuned, 16, tanh, true},
		"a large array":           {tuned, 512, tanh, false},
		"a row of a large array":  {tuned, 512, row, true},
		"a matmul in the library": {tuned, 512, gram, true},
		"a matmul in XLA":         {Target, 512, gram, false},
		"full effort":             {tuned.AtFullEffort(), 16, tanh, false},
		"a TPU":                   {tpu.Target, 16, tanh, false},
	} {
		flags := c.target.FlagsFor(lowered(c.target, hlo.Float32, []int{c.side, c.side}, c.build))
		if isQuick := flags["xla_backend_optimization_level"] == 0; isQuick != c.isQuick {
			t.Errorf("%s: quick is %v", name, isQuick)
		}
	}
}
