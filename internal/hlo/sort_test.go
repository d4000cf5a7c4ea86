package hlo_test

import (
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

func TestPaddingNeverOutranksATrueElement(t *testing.T) {
	rising := func(left, right []hlo.Value) hlo.Value { return left[0].Lt(right[0]) }
	for name, build := range map[string]func(x hlo.Value) hlo.Value{
		"sort":       func(x hlo.Value) hlo.Value { return hlo.Sort([]hlo.Value{x, x.Tanh()}, 1, rising)[1] },
		"sort aside": func(x hlo.Value) hlo.Value { return hlo.Sort([]hlo.Value{x}, 2, rising)[0] },
		"top k": func(x hlo.Value) hlo.Value {
			values, indices := x.Abs().Neg().MoveDim(1, 2).TopK(3)
			return values.Add(indices.Convert(hlo.Float32))
		},
	} {
		t.Run(name, func(t *testing.T) {
			run := bt.CompilePadded(t, withLength(13, build), withLength(6, build))
			exact, x := withLength(9, build), bt.Random(1, 2, 9, 4)
			bt.RequireClose(t, run(exact, x)[0], bt.Compile(t, exact)(bt.Bytes(x.Values))[0])
		})
	}
}
