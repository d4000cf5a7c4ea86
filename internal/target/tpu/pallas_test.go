package tpu

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/tpus"
)

// requestsOf returns what JAX is asked for when a function is lowered for a chip, and the names of its instructions.
func requestsOf(t target.Target, chip string, build func(*hlo.Builder) hlo.Value) (requests []jax.Request, names string) {
	generation, _ := tpus.GenerationOf(chip)
	t = WithPallas(t, Pallas{Chip: generation, Export: func(r jax.Request) (string, error) {
		requests = append(requests, r)
		return "", nil
	}})
	b := hlo.Builder{Precision: hlo.Highest}
	f := b.Finish(build(&b))
	for _, pass := range t.Passes {
		f = pass.Run(t, f)
	}
	for in := range f.Walk() {
		names += in.Name() + " "
	}
	return requests, names
}

func groupedMatMul(dtype hlo.DType, rows, width int) func(*hlo.Builder) hlo.Value {
	return func(b *hlo.Builder) hlo.Value {
		parameter := func(dtype hlo.DType, dims ...int) hlo.Value { return b.Parameter(hlo.Type{DType: dtype, Dims: dims}) }
		return parameter(dtype, rows, width).GroupedMatMul(parameter(dtype, 4, width, width), parameter(hlo.Int32, 4), 2)
	}
}

func TestAGroupedMatMulReachesAChipsKernelsInBFloat16Alone(t *testing.T) {
	for dtype, passes := range map[hlo.DType]int{hlo.BFloat16: 1, hlo.Float16: 3, hlo.Float32: 6} {
		requests, _ := requestsOf(Target, "v6e", groupedMatMul(dtype, 4000, 2048))
		want := jax.Request{
			Function: "megablox_matmul", Platform: "tpu", Chip: jax.Chip{Kind: "TPU v6 lite", Cores: 1},
			Options:   map[string]any{"is_transposed": true, "tile": []int{512, 1024, 1024}},
			Arguments: []jax.Array{{DType: "bfloat16", Sizes: []int{4096, 2048}}, {DType: "bfloat16", Sizes: []int{4, 2048, 2048}}, {DType: "int32", Sizes: []int{4}}},
		}
		if !reflect.DeepEqual(requests, slices.Repeat([]jax.Request{want}, passes)) {
			t.Errorf("for %v, JAX was asked for %+v", dtype, requests)
		}
		if requests, names := requestsOf(Target, "v6e", groupedMatMul(dtype, 200, 8)); requests != nil || strings.Count(names, "ragged_dot") != passes {
			t.Errorf("a narrow one in %v became %s", dtype, names)
		}
	}
}

func TestAChipWithLessFastMemoryGetsSmallerTiles(t *testing.T) {
	requests, _ := requestsOf(Target, "v5e", groupedMatMul(hlo.BFloat16, 4000, 2048))
	if tile := requests[0].Options["tile"]; !reflect.DeepEqual(tile, []int{512, 512, 512}) {
		t.Errorf("the tile is %v", tile)
	}
}

func TestRoundingDoesNotOpenWhatPallasTakes(t *testing.T) {
	if _, names := requestsOf(WithRounding(target.Plain()), "v6e", groupedMatMul(hlo.Float32, 128, 128)); !strings.Contains(names, hlo.ImportedName) {
		t.Errorf("the program is %s", names)
	}
}
