package tpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// narrowMatMul gives a TPU's matrix unit two narrow operands as they are. With only one, XLA fuses its widening.
func narrowMatMul(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	x, y, result := target.BeforeWidening(operands[0]), target.BeforeWidening(operands[1]), in.Results()[0].DType
	if !x.Exists() || !y.Exists() || x.DType().IsFloat() != result.IsFloat() || y.DType().IsFloat() != result.IsFloat() || result.Size() != 4 {
		return nil
	}
	return []hlo.Value{in.Repeat(result, x, y)}
}

// selectAndScatter finds each window's maximum again, as JAX's gradient of max pooling does. That needs no positions,
// and a TPU's compiler has a kernel for it.
func selectAndScatter(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	w := in.Attributes().Window()
	if in.Attributes().Has(hlo.PaddedAttribute) || hlo.Product(w.Dilations) > 1 || slices.Min(w.High) < 0 {
		return nil
	}
	grad, x := operands[0], operands[2]
	return []hlo.Value{x.ScatterToMaxima(grad, w)}
}

// exportedForTPU calls the module that JAX has exported for a TPU. With none, it leaves a call that the checker refuses.
func exportedForTPU(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	b, module := operands[0].Builder(), in.Attributes().Text("tpu")
	// The composite has one operand of its own, and another if it is padded.
	operands = operands[:len(operands)-1]
	if in.Attributes().Has(hlo.PaddedAttribute) {
		operands = operands[:len(operands)-1]
	}
	if module == "" {
		return b.CustomCall("not_exported_for_tpu", nil, in.Results(), operands...)
	}
	return b.Imported(module, in.Results(), operands...)
}

// onNumbers takes the way that needs no bits of a float64.
func onNumbers(_ hlo.Instr, ways []hlo.Value) []hlo.Value { return ways[:1] }
