package hlo_test

import (
	"errors"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

func bucket(size int) int { return (size + 15) / 16 * 16 }

func withLength(length int, build func(x hlo.Value) hlo.Value) *hlo.Func {
	var b hlo.Builder
	return b.Finish(build(floats(&b, 2, length, 4)))
}

func TestPaddedPrimitivesMatchExactOnes(t *testing.T) {
	for name, build := range map[string]func(x hlo.Value) hlo.Value{
		"mean":          func(x hlo.Value) hlo.Value { return x.Mean(0, 1) },
		"maximum":       func(x hlo.Value) hlo.Value { return x.Sub(9).Amax(1) },
		"product":       func(x hlo.Value) hlo.Value { return x.MoveDim(1, 2).MatMul(x) },
		"merge":         func(x hlo.Value) hlo.Value { return x.Reshape(2*x.Dim(1), 4).Tanh() },
		"merge leading": func(x hlo.Value) hlo.Value { return x.Reshape(2, 4*x.Dim(1)).Tanh() },
		"regroup":       func(x hlo.Value) hlo.Value { return x.Reshape(2, 4, x.Dim(1)).Tanh() },
		"unsqueeze":     func(x hlo.Value) hlo.Value { return x.Unsqueeze(1, 4).Tanh().Squeeze(1) },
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
			padded, err := hlo.Pad(withLength(13, build), withLength(6, build), bucket)
			bt.Must(t, err)
			run := bt.CompilePadded(t, padded)
			for _, length := range []int{5, 9, 14} {
				exact, x := withLength(length, build), bt.Random(1, 2, length, 4)
				bt.RequireClose(t, run(exact, x)[0], bt.Compile(t, exact)(bt.Bytes(x.Values))[0])
			}
		})
	}
}

func TestPaddingRefusesWhatItCannotServe(t *testing.T) {
	sum := func(x hlo.Value) hlo.Value { return x.Sum(1) }
	padded, err := hlo.Pad(withLength(5, sum), withLength(6, sum), bucket)
	bt.Must(t, err)
	if _, err := padded.Sizes(withLength(17, sum)); err == nil {
		t.Error("a length beyond the bucket was accepted")
	}
	var b hlo.Builder
	if _, err := padded.Sizes(b.Finish(sum(floats(&b, 3, 5, 4)))); err == nil {
		t.Error("a change in a fixed dimension was accepted")
	}
	if _, err := padded.Sizes(withLength(5, hlo.Value.Tanh)); !errors.Is(err, hlo.ErrStructure) {
		t.Errorf("another function gave %v", err)
	}

	// A size folded into a constant is what Value.Size exists to avoid.
	folded := func(x hlo.Value) hlo.Value { return x.Sum(1).Div(x.Dim(1)) }
	if _, err := hlo.Pad(withLength(5, folded), withLength(6, folded), bucket); !errors.Is(err, hlo.ErrStructure) {
		t.Errorf("a folded size gave %v", err)
	}
	scan := func(x hlo.Value) hlo.Value { return x.CumSum(1) }
	if _, err := hlo.Pad(withLength(5, scan), withLength(6, scan), bucket); err == nil {
		t.Error("a primitive with no padding rule was padded")
	}
}
