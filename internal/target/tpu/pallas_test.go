package tpu

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/target"
)

// groupedMatMulOn returns the names of the instructions that a target makes of a grouped matmul.
func groupedMatMulOn(t target.Target, dtype hlo.DType, rows int) (names string) {
	var b hlo.Builder
	parameter := func(dtype hlo.DType, dims ...int) hlo.Value { return b.Parameter(hlo.Type{DType: dtype, Dims: dims}) }
	f := b.Finish(parameter(dtype, rows, 8).GroupedMatMul(parameter(dtype, 3, 4, 8), parameter(hlo.Int32, 3), 2))
	for _, pass := range t.Passes {
		f = pass.Run(t, f)
	}
	for in := range f.Walk() {
		names += in.Name() + " "
	}
	return names
}

func TestWhatPallasDeclinesKeepsTheTargetsKernel(t *testing.T) {
	var requests []jax.Request
	chosen := WithPallas(Target, func(r jax.Request) (string, error) {
		requests = append(requests, r)
		return "", nil
	})
	for _, c := range []struct {
		dtype hlo.DType
		rows  int
		want  string
	}{{hlo.BFloat16, 256, hlo.ImportedName}, {hlo.BFloat16, 200, "ragged_dot"}, {hlo.Float16, 256, "ragged_dot"}} {
		if names := groupedMatMulOn(chosen, c.dtype, c.rows); !strings.Contains(names, c.want) {
			t.Errorf("%d rows of %v became %s", c.rows, c.dtype, names)
		}
	}
	want := []jax.Request{{Function: "megablox_matmul", Platform: "tpu", Options: map[string]any{"is_transposed": true}, Arguments: []jax.Array{
		{DType: "bfloat16", Sizes: []int{256, 8}}, {DType: "bfloat16", Sizes: []int{3, 4, 8}}, {DType: "int32", Sizes: []int{3}},
	}}}
	if !reflect.DeepEqual(requests, want) {
		t.Errorf("JAX was asked for %+v", requests)
	}
}

func TestRoundingDoesNotOpenWhatPallasTakes(t *testing.T) {
	chosen := WithRounding(WithPallas(target.Plain(), func(jax.Request) (string, error) { return "", nil }))
	if names := groupedMatMulOn(chosen, hlo.Float32, 128); !strings.Contains(names, hlo.ImportedName) {
		t.Errorf("the program is %s", names)
	}
}

func TestAFailedExportFailsTheProgram(t *testing.T) {
	chosen := WithPallas(Target, func(jax.Request) (string, error) { return "", errors.New("too wide") })
	if err := fault.Catch(func() { groupedMatMulOn(chosen, hlo.Float32, 128) }); err == nil || !strings.HasPrefix(err.Error(), "too wide: unset") {
		t.Errorf("got %v", err)
	}
}
