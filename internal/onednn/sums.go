package onednn

// #include <onednn.h>
import "C"

import "torchtpu-go/internal/hlo"

// Sums builds the custom call that sees a Float32 array as [outer, terms, inner], and sums it to [outer, blocks, inner].
func Sums(x hlo.Value, outer, terms, inner, blocks, threads int) hlo.Value {
	attributes := hlo.Attributes{
		hlo.IntsAttribute("operation", []int{C.ONEDNN_SUMS}), hlo.IntsAttribute("threads", []int{threads}),
		hlo.IntsAttribute("sizes", []int{outer, terms, inner, blocks}),
	}
	result := hlo.Type{DType: hlo.Float32, Dims: []int{outer, blocks, inner}}
	return x.Builder().CustomCall(handlerName, attributes, []hlo.Type{result}, x)[0]
}
