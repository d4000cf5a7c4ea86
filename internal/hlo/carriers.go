package hlo

import "slices"

// MovingBits returns the function with its narrow floats moved as unsigned integers. XLA's CPU compiler
// would move them as float32, which changes the payload of a NaN. Such a float may well be the bytes of
// some other dtype, seen through a view.
func (f *Func) MovingBits() *Func {
	return f.rewritten(func(in instr, operands []Value) Value {
		dtype := in.typ.DType
		replaces := in.prim == scatterOp && len(in.regions[0].instrs) == 2
		if !dtype.IsFloat() || dtype.Size() >= 4 || !replaces && !slices.Contains(widenedOnCPU, in.prim) {
			return Value{}
		}
		b := operands[0].b
		in.typ.DType = Unsigned(dtype.Size())
		for i, x := range operands {
			if x.DType() == dtype {
				operands[i] = x.asBits()
			}
		}
		if replaces {
			in.regions = b.combiner([]Value{operands[0]}, Binary(Replace))
		}
		return b.emit(in, operands...).Bitcast(dtype)
	})
}

// widenedOnCPU holds the movers that the CPU compiler does not run on narrow floats as they are.
var widenedOnCPU = []*primitive{sliceOp, dynamicSliceOp, updateOp, concatOp, padOp, selectOp}

func (x Value) asBits() Value {
	bits := Unsigned(x.DType().Size())
	if in := &x.b.f.instrs[x.id]; in.prim == bitcastOp && x.b.f.instrs[in.operands[0]].typ.DType == bits {
		return Value{x.b, in.operands[0]}
	}
	return x.Bitcast(bits)
}
