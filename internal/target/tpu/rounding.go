package tpu

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// round does matmuls and convolutions as a TPU's matrix unit does them: on bfloat16 parts of the
// operands, summed in float32. Other composites are opened, so that those within them are reached.
var round = target.Pass{Name: "round as a TPU", Run: func(t target.Target, f *hlo.Func) *hlo.Func {
	var rewrite hlo.Rewrite
	rewrite = func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
		if !in.IsComposite() {
			return nil
		}
		if in.Name() == hlo.MatMulName || in.Name() == hlo.ConvolutionName {
			return rounded(in, operands)
		}
		if results := t.JAXKernels.Replace(in, operands); results != nil {
			return results
		}
		return in.Body(operands, rewrite)
	}
	return f.Rewritten(rewrite)
}}

func rounded(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if in.Results()[0].DType != hlo.Float32 || operands[0].DType() == hlo.BFloat16 {
		return nil
	}
	// The parts are exact in float32, and so are their products at the highest precision.
	operands[0].Builder().Precision = hlo.Highest
	return []hlo.Value{inPasses(operands[0], operands[1], int(in.Precision())+1, func(x, y hlo.Value) hlo.Value { return in.Repeat(hlo.Float32, x, y) })}
}

// inPasses divides two factors into count parts each, and sums the products that matter.
func inPasses(x, y hlo.Value, count int, product func(x, y hlo.Value) hlo.Value) hlo.Value {
	left, right := split(x, count), split(y, count)
	multiply := func(i, j int) hlo.Value { return product(left[i], right[j]) }
	// One, three or six passes: those whose parts are together less than count places down.
	var rest hlo.Value
	for depth := count - 1; depth > 0; depth-- {
		for i := range depth + 1 {
			if term := multiply(i, depth-i); rest.Exists() {
				rest = rest.Add(term)
			} else {
				rest = term
			}
		}
	}
	leading := multiply(0, 0)
	if !rest.Exists() {
		return leading
	}
	return leading.IsFinite().Select(leading.Add(rest), leading)
}

// split divides x into float32 arrays that are each exact in bfloat16, largest first.
func split(x hlo.Value, count int) (parts []hlo.Value) {
	for rest := x.Convert(hlo.Float32); len(parts) < count; {
		part := rest.Convert(hlo.BFloat16).Convert(hlo.Float32)
		parts, rest = append(parts, part), rest.Sub(part)
	}
	return parts
}
