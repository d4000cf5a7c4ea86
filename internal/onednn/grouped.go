package onednn

// #include <onednn.h>
import "C"

import "torchtpu-go/internal/hlo"

// Grouped builds the custom call for one of the IR's two grouped composites, on Float32 operands. The handler divides
// the work itself, since only it can see the offsets.
func Grouped(in hlo.Instr, x, y, offsets hlo.Value, threads int) hlo.Value {
	result := in.Results()[0]
	columns := result.Dims[len(result.Dims)-1]
	// The strides are those of one group's matrix, as [summed, columns].
	operation, strides := C.ONEDNN_GROUPED_SUMS, []int{columns, 1}
	if in.Name() == hlo.GroupedMatMulName {
		operation = C.ONEDNN_GROUPED_MATMUL
		if in.Attributes().Int("summed") == 2 {
			strides = []int{1, x.Dim(1)}
		}
	}
	attributes := hlo.Attributes{
		hlo.IntsAttribute("operation", []int{operation}), hlo.IntsAttribute("threads", []int{threads}),
		hlo.IntsAttribute("sizes", []int{offsets.Dim(0), x.Dim(0), x.Dim(1), columns}), hlo.IntsAttribute("right_strides", strides),
	}
	return x.Builder().CustomCall(handlerName, attributes, []hlo.Type{result}, x, y, offsets)[0]
}
