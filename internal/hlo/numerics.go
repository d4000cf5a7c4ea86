package hlo

import "strings"

// RoundedAsTPU returns the function with its products and convolutions done as a TPU's matrix unit does
// them: on bfloat16 pieces of the operands, summed in float32.
func (f *Func) RoundedAsTPU() *Func {
	return f.rewritten(func(in instr, operands []Value) Value {
		if in.prim != dotOp && in.prim != convolutionOp || in.typ.DType != Float32 || operands[0].DType() == BFloat16 {
			return Value{}
		}
		count := 1
		for _, precision := range []Precision{High, Highest} {
			if strings.Contains(in.text, precision.String()+">") {
				count = int(precision) + 1
			}
		}
		left, right := pieces(operands[0], count), pieces(operands[1], count)
		// The pieces are exact in float32, and so are their products at the highest precision.
		in.text = (&Builder{Precision: Highest}).precisionConfig()
		product := func(i, j int) Value { return left[i].b.emit(in, left[i], right[j]) }
		// One, three or six passes: those whose pieces are together less than count steps down.
		var rest Value
		for steps := count - 1; steps > 0; steps-- {
			for i := range steps + 1 {
				if term := product(i, steps-i); rest.Exists() {
					rest = rest.Add(term)
				} else {
					rest = term
				}
			}
		}
		if leading := product(0, 0); rest.Exists() {
			return leading.IsFinite().Select(leading.Add(rest), leading)
		}
		return product(0, 0)
	})
}

// pieces splits x into float32 arrays that are each exact in bfloat16, largest first.
func pieces(x Value, count int) (parts []Value) {
	for rest := x.Convert(Float32); len(parts) < count; {
		part := rest.Convert(BFloat16).Convert(Float32)
		parts, rest = append(parts, part), rest.Sub(part)
	}
	return parts
}
