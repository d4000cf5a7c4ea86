package tpu

import (
	"math/bits"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// Neither of a TPU's kernels for groups takes float16, or heeds the precision of a float32 matmul. So those become
// several matmuls of bfloat16 parts, as they do in Google's backend.
var splitGrouped = target.Rewriting("split grouped matmuls into bfloat16", func(in hlo.Instr, given []hlo.Value) []hlo.Value {
	if in.Name() != hlo.GroupedMatMulName && in.Name() != hlo.GroupedSumsName || given[0].DType() != hlo.Float32 && given[0].DType() != hlo.Float16 {
		return nil
	}
	x, y, offsets := groupedOperands(in, given)
	parts := int(in.Precision()) + 1
	if x.DType() == hlo.Float16 {
		parts = 2
	}
	return []hlo.Value{inPasses(x, y, parts, func(x, y hlo.Value) hlo.Value {
		if x, y = x.Convert(hlo.BFloat16), y.Convert(hlo.BFloat16); in.Name() == hlo.GroupedSumsName {
			return x.GroupedSums(y, offsets)
		}
		return x.GroupedMatMul(y, offsets, in.Attributes().Int("summed"))
	})}
})

// groupedOperands returns operands whose padding counts for nothing. A group that is padding has no rows.
func groupedOperands(in hlo.Instr, given []hlo.Value) (x, y, offsets hlo.Value) {
	zeroed := in.ZeroPadded(given)
	if groups := in.TrueSize(given, 2, 0); groups.Exists() {
		zeroed[2] = zeroed[2].Iota(0).Lt(groups).Select(zeroed[2], zeroed[2].Amax(0))
	}
	return zeroed[0], zeroed[1], zeroed[2]
}

// inGroups zeroes the rows of a grouped matmul that are in no group, which both kernels leave undefined.
func inGroups(result, offsets hlo.Value) hlo.Value {
	return result.Iota(0).Lt(offsets.Amax(0)).Select(result, 0)
}

// raggedDot gives a grouped composite to XLA as JAX's ragged_dot does, since a TPU's compiler has a kernel for that.
func raggedDot(in hlo.Instr, given []hlo.Value) []hlo.Value {
	x, y, offsets := groupedOperands(in, given)
	if x.DType() == hlo.Float64 {
		return nil
	}
	result := in.RaggedDot(x, y, offsets)
	if in.Name() == hlo.GroupedMatMulName {
		result = inGroups(result, offsets)
	}
	return []hlo.Value{result}
}

// These are MaxText's tiles for megablox: that of the rows, and that of the other two sides.
const mostGroupRows, mostGroupColumns = 512, 1024

func (p Pallas) megablox(in hlo.Instr, given []hlo.Value) []hlo.Value {
	result := in.Results()[0]
	rows, groups, inner, outer := given[0].Dim(0), given[2].Dim(0), given[0].Dim(1), result.Dims[len(result.Dims)-1]
	if !hasKernelDType(given[0]) || min(rows, inner, outer) < lanes && !p.TakesAll {
		return nil
	}
	// Each group costs at least one tile of rows, so that is near the mean size of a group.
	rowTile, side := min(max(1<<bits.Len(uint(rows/groups))/2, lanes), mostGroupRows), mostGroupColumns
	for megabloxBytes(rowTile, min(inner, side), min(outer, side), given[0].DType()) > p.Chip.KernelMemory {
		side /= 2
	}
	x, y, offsets := groupedOperands(in, given)
	inTiles := func(x hlo.Value) hlo.Value { return x.Resize([]int{roundedUp(rows, rowTile), x.Dim(1)}) }
	// Half of a tile is wasted on each group, on average.
	visited := float64(roundedUp(rows, rowTile)+(groups-1)*rowTile/2) * float64(roundedUp(outer, p.Chip.MatrixUnit))
	c := kernelCall{
		function: "megablox_sums", options: map[string]any{"tile": []int{rowTile, min(inner, side), min(outer, side)}}, precision: in.Precision(),
		arguments: []hlo.Value{inTiles(x), y, hlo.GroupSizes(offsets)}, results: in.Results(),
		cost: kernelCost{flops: visited * p.matrixFLOPs(inner, x.DType(), in.Precision()), neededFLOPs: 2 * float64(rows) * float64(inner*outer)},
	}
	if in.Name() == hlo.GroupedSumsName {
		c.arguments[1] = inTiles(y)
		return p.call(c)
	}
	c.function, c.options["is_transposed"] = "megablox_matmul", in.Attributes().Int("summed") == 2
	c.results[0].Dims = []int{c.arguments[0].Dim(0), outer}
	return []hlo.Value{inGroups(p.call(c)[0].Resize(result.Dims), offsets)}
}

// megabloxBytes bounds the fast memory of either kernel. Two operands are buffered twice, and a float32 result three times.
func megabloxBytes(rows, inner, outer int, dtype hlo.DType) int {
	return 2*dtype.Size()*(rows*inner+max(rows, inner)*outer) + 3*4*max(rows, inner)*outer
}
