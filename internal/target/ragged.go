package target

import "torchtpu-go/internal/hlo"

// raggedDot gives a grouped composite to XLA as JAX's ragged_dot does, since a TPU's compiler has a kernel for that.
func raggedDot(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if in.Attributes().Has(hlo.PaddedAttribute) {
		return nil
	}
	result := in.RaggedDot(operands[0], operands[1], operands[2])
	if in.Name() == hlo.GroupedMatMulName {
		result = result.Iota(0).Lt(operands[2].Amax(0)).Select(result, 0)
	}
	return []hlo.Value{result}
}
