package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// XLA's CPU compiler finds the maximum of a row one element at a time, with a branch for each. Across rows it
// uses vectors, and is over ten times as fast. So a row is first folded into a few lanes, as if it were many rows.
var findExtremaInLanes = target.Rewriting("find extrema in lanes", inLanes)

const (
	lanes = 16
	// A smaller array is not worth a second kernel.
	minLaneElements = 1 << 13
)

func inLanes(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	combine := target.Combinations[in.Combination()]
	if in.Name() != "stablehlo.reduce" || in.Combination() != "stablehlo.maximum" && in.Combination() != "stablehlo.minimum" {
		return nil
	}
	x, identity, dims := operands[0], operands[1], in.Dimensions()
	last := x.Rank() - 1
	if x.DType() == hlo.Bool || !slices.Contains(dims, last) || x.Dim(last) < 2*lanes || x.Type().Elements() < minLaneElements {
		return nil
	}
	folds := target.CeilDiv(x.Dim(last), lanes)
	x = x.Pad(identity, nil, hlo.With(hlo.Repeat(0, x.Rank()), last, folds*lanes-x.Dim(last)), nil)
	folded := target.Reduced(x.Reshape(append(hlo.With(x.Dims(), last, folds), lanes)...), identity, []int{last}, combine)
	// Without the barrier, XLA would merge the two reductions again.
	return []hlo.Value{target.Reduced(hlo.Barrier(folded)[0], identity, dims, combine)}
}
