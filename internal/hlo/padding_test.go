package hlo_test

import (
	"reflect"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

func withLength(length int, build func(x hlo.Value) hlo.Value) *hlo.Func {
	var b hlo.Builder
	return b.Finish(build(floats(&b, 2, length, 4)))
}

func TestPaddedPrimitivesMatchExactOnes(t *testing.T) {
	for name, build := range map[string]func(x hlo.Value) hlo.Value{
		"mean":          func(x hlo.Value) hlo.Value { return x.Mean(0, 1) },
		"maximum":       func(x hlo.Value) hlo.Value { return x.Sub(9).Amax(1) },
		"matmul":        func(x hlo.Value) hlo.Value { return x.MoveDim(1, 2).MatMul(x) },
		"merge":         func(x hlo.Value) hlo.Value { return x.Reshape(2*x.Dim(1), 4).Tanh() },
		"merge leading": func(x hlo.Value) hlo.Value { return x.Reshape(2, 4*x.Dim(1)).Tanh() },
		"regroup":       func(x hlo.Value) hlo.Value { return x.Reshape(2, 4, x.Dim(1)).Tanh() },
		"unsqueeze":     func(x hlo.Value) hlo.Value { return x.Unsqueeze(1, 4).Tanh().Squeeze(1) },
		"scan":          func(x hlo.Value) hlo.Value { return x.CumSum(1) },
		"reverse":       func(x hlo.Value) hlo.Value { return x.Reverse(1, 2) },
		"concatenate":   func(x hlo.Value) hlo.Value { return hlo.Concat(1, x.Narrow(1, 0, 2), x) },
		"append":        func(x hlo.Value) hlo.Value { return hlo.Concat(1, x, x.Narrow(1, 1, 1)) },
		"last":          func(x hlo.Value) hlo.Value { return x.At(1, x.Dim(1)-1) },
		"all but first": func(x hlo.Value) hlo.Value { return x.Narrow(1, 1, x.Dim(1)-1) },
		"pad":           func(x hlo.Value) hlo.Value { return x.Pad(7, []int{0, 1, 0}, []int{0, 1, 0}, nil) },
		"positions": func(x hlo.Value) hlo.Value {
			return x.Builder().Positions(hlo.Int32, x.Dims()).Convert(hlo.Float32)
		},
		"dynamic slice": func(x hlo.Value) hlo.Value {
			return x.DynamicNarrow(1, x.Builder().Int(hlo.Int32, 2), x.Dim(1)-2)
		},
		"update": func(x hlo.Value) hlo.Value {
			return x.UpdateAlong(1, x.Narrow(1, 0, x.Dim(1)-2).Neg(), x.Builder().Int(hlo.Int32, 1))
		},
		"gather and scatter": func(x hlo.Value) hlo.Value {
			index := x.Builder().Iota(hlo.Int32, x.Dims()[1:2], 0).Rem(3)
			return x.Scatter([]int{1}, []hlo.Value{index}, x.Gather([]int{1}, index), hlo.Value.Add)
		},
	} {
		t.Run(name, func(t *testing.T) {
			run := bt.CompilePadded(t, withLength(13, build), withLength(6, build))
			for _, length := range []int{5, 9, 14} {
				exact, x := withLength(length, build), bt.Random(1, 2, length, 4)
				bt.RequireClose(t, run(exact, x)[0], bt.Compile(t, exact)(bt.Bytes(x.Values))[0])
			}
		})
	}
}

func TestASizeInAConstantIsStructure(t *testing.T) {
	mean := func(x hlo.Value) hlo.Value { return x.Mean(1) }
	if !reflect.DeepEqual(withLength(5, mean).Structure(), withLength(6, mean).Structure()) {
		t.Error("a mean's structure depends on its length")
	}
	// This is what Value.Size exists to avoid.
	folded := func(x hlo.Value) hlo.Value { return x.Sum(1).Div(x.Dim(1)) }
	if reflect.DeepEqual(withLength(5, folded).Structure(), withLength(6, folded).Structure()) {
		t.Error("a folded size went unnoticed")
	}
}

func TestPaddingRefusesASizeThatHasNoRule(t *testing.T) {
	transform := func(size int) *hlo.Func {
		var b hlo.Builder
		return b.Finish(floats(&b, 2, size).FFT())
	}
	buckets, _ := bt.Buckets(transform(5), transform(6))
	if _, refusal := hlo.Pad(transform(5), buckets); refusal == nil {
		t.Error("the length of a Fourier transform was padded")
	}
}
