package hlo_test

import (
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

// The inner loop takes x from two functions out, and a row from one.
func pairwiseProducts(x hlo.Value) hlo.Value {
	rows := x.Size(1).Convert(hlo.Int32)
	return hlo.For(rows.Const(0), rows, []hlo.Value{x.Sum(1).Full(0)}, func(i hlo.Value, sums []hlo.Value) []hlo.Value {
		row := x.DynamicNarrow(1, i, 1)
		return hlo.For(i.Const(0), rows, sums, func(j hlo.Value, sums []hlo.Value) []hlo.Value {
			return []hlo.Value{sums[0].Add(x.DynamicNarrow(1, j, 1).Mul(row).Squeeze(1))}
		})
	})[0]
}

func TestALoopMayUseTheValuesAroundItEvenWhenPadded(t *testing.T) {
	x, exact := bt.Random(1, 2, 9, 4), withLength(9, pairwiseProducts)
	want := bt.Compile(t, withLength(9, func(x hlo.Value) hlo.Value { return x.Sum(1).Square() }))(bt.Bytes(x.Values))[0]
	bt.Must(t, exact.Verify())
	bt.RequireClose(t, bt.Compile(t, exact)(bt.Bytes(x.Values))[0], want)
	bt.RequireClose(t, bt.CompilePadded(t, withLength(13, pairwiseProducts), withLength(6, pairwiseProducts))(exact, x)[0], want)
}
