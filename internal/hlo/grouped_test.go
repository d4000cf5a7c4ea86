package hlo_test

import (
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

// The CPU plugin knows XLA's instruction too, so what a TPU is sent can be checked here.
func TestARaggedDotComputesWhatTheBodyDoes(t *testing.T) {
	for name, c := range map[string]struct {
		right bt.Array
		build func(x, y, offsets hlo.Value) hlo.Value
	}{
		"matmul":     {bt.Random(2, 3, 4, 5), func(x, y, offsets hlo.Value) hlo.Value { return x.GroupedMatMul(y, offsets, 1) }},
		"transposed": {bt.Random(2, 3, 5, 4), func(x, y, offsets hlo.Value) hlo.Value { return x.GroupedMatMul(y, offsets, 2) }},
		"sums":       {bt.Random(2, 21, 5), hlo.Value.GroupedSums},
	} {
		t.Run(name, func(t *testing.T) {
			var b hlo.Builder
			x, y := b.Parameter(hlo.Type{DType: hlo.Float32, Dims: []int{21, 4}}), b.Parameter(hlo.Type{DType: hlo.Float32, Dims: c.right.Dims})
			f := b.Finish(c.build(x, y, b.Parameter(hlo.Type{DType: hlo.Int32, Dims: []int{3}})))
			ragged := f.Rewritten(func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
				return []hlo.Value{in.RaggedDot(operands[0], operands[1], operands[2])}
			})
			inputs := [][]byte{bt.Bytes(bt.Random(1, 21, 4).Values), bt.Bytes(c.right.Values), bt.Bytes([]int32{19, 19, 21})}
			bt.RequireClose(t, bt.Compile(t, ragged)(inputs...)[0], bt.Compile(t, f)(inputs...)[0])
		})
	}
}
