package hlo_test

import (
	"strings"
	"testing"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/hlo"
)

func floats(b *hlo.Builder, dims ...int) hlo.Value {
	return b.Parameter(hlo.Type{DType: hlo.Float32, Dims: dims})
}

func TestShapeRulesRefuseWhatXLAWould(t *testing.T) {
	for name, build := range map[string]func(x hlo.Value){
		"broadcast":     func(x hlo.Value) { x.Add(floats(x.Builder(), 4)) },
		"mixed dtypes":  func(x hlo.Value) { x.Add(x.Convert(hlo.Int32)) },
		"domain":        func(x hlo.Value) { x.Convert(hlo.Int32).Exp() },
		"matmul":        func(x hlo.Value) { x.MatMul(x) },
		"reshape":       func(x hlo.Value) { x.Reshape(5) },
		"negative size": func(x hlo.Value) { x.Reshape(-2, -3) },
		"permutation":   func(x hlo.Value) { x.Transpose(0, 0) },
		"slice":         func(x hlo.Value) { x.Narrow(1, 2, 2) },
		"reduction":     func(x hlo.Value) { x.Sum(2) },
		"concatenation": func(x hlo.Value) { hlo.Concat(0, x, x.Transpose(1, 0)) },
		"float index":   func(x hlo.Value) { x.Gather([]int{0}, x) },
		"overflow":      func(x hlo.Value) { x.Builder().Zeros(hlo.Float32, 1<<40, 1<<40) },
	} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if _, refused := recover().(*hlo.ShapeError); !refused {
					t.Error("no shape error")
				}
			}()
			build(floats(&hlo.Builder{}, 2, 3))
		})
	}
}

func TestFinishDropsUnusedInstructions(t *testing.T) {
	var b hlo.Builder
	x := floats(&b, 2)
	x.Exp()
	text, err := b.Finish(x.Tanh()).Module(nil)
	if err != nil || strings.Contains(text, "exponential") || !strings.Contains(text, "tanh") {
		t.Errorf("got %v and\n%s", err, text)
	}
}

func TestModuleRefusesBadDonations(t *testing.T) {
	var b hlo.Builder
	x, y := floats(&b, 2), floats(&b, 2)
	f := b.Finish(x.Add(y), x.Sum(0))
	for _, donated := range []map[int]int{{0: 1}, {0: 0, 1: 0}, {2: 0}, {0: 2}} {
		if _, err := f.Module(donated); err == nil {
			t.Errorf("%v was accepted", donated)
		}
	}
}

func TestAKeyFollowsContent(t *testing.T) {
	builds := []func(x, y hlo.Value) hlo.Value{
		func(x, y hlo.Value) hlo.Value { return x.Sub(y) },
		func(x, y hlo.Value) hlo.Value { return y.Sub(x) },
		func(x, _ hlo.Value) hlo.Value { return x.Sub(1) },
		func(x, _ hlo.Value) hlo.Value { return x.Sub(2) },
		func(x, _ hlo.Value) hlo.Value { return x.Sum(0) },
		func(x, _ hlo.Value) hlo.Value { return x.Sum(1) },
		func(x, y hlo.Value) hlo.Value { return x.MatMul(y) },
		func(x, y hlo.Value) hlo.Value {
			x.Builder().Precision = hlo.Highest
			return x.MatMul(y)
		},
	}
	var functions canon.Encoder[hlo.Func]
	seen := map[canon.Digest]int{}
	for range 2 {
		for i, build := range builds {
			var b hlo.Builder
			seen[functions.Sum(b.Finish(build(floats(&b, 2, 2), floats(&b, 2, 2))))] = i
		}
	}
	if len(seen) != len(builds) {
		t.Errorf("%d functions have %d fingerprints", len(builds), len(seen))
	}
}
