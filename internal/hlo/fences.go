package hlo

import "slices"

// PyTorch rounds the result of each op. XLA does not promise that. Its simplifier turns a/b/b into
// a/(b*b), drops the logarithm of an exponential, and multiplies by the reciprocal of a constant. Its
// code generator joins a product and a sum into one instruction, for some users of the product and not
// for others. Every such rewrite has to see how an operand was made.
//
// A fence hides that. It is select(x == nan, 2, x), where nan is a parameter of the program. No number
// equals NaN, so it gives x with all its bits. But no compiler can know that, on any backend and under
// any flags. Unlike an optimization barrier, a fence fuses with its neighbours, and costs no memory.

// use says what arithmetic a value reaches, directly or by being moved.
type use uint8

const (
	// scaled is for an operand of a multiplication or a division.
	scaled use = 1 << iota
	// combined is for an operand of any other arithmetic.
	combined
)

// arithmetic holds the primitives that XLA may merge with their neighbours, and how each uses its operands.
var arithmetic = func() map[*primitive]use {
	uses := map[*primitive]use{&mulOp.primitive: scaled, &divOp.primitive: scaled, dotOp: combined, convolveOp: combined, callOp: combined, importedOp: combined}
	for _, op := range []*elementwise{
		addOp, subOp, remOp, powOp, atan2Op, expOp, expm1Op, logOp, log1pOp, logisticOp, sqrtOp, rsqrtOp, sinOp, cosOp, tanOp, tanhOp,
		erfOp, asinOp, acosOp, asinhOp, acoshOp, atanhOp, erfinvOp,
	} {
		uses[&op.primitive] = combined
	}
	return uses
}()

// movers holds the primitives whose results are elements of their operands.
var movers = []*primitive{
	broadcastOp, transposeOp, reshapeOp, reverseOp, sliceOp, dynamicSliceOp, updateOp, concatOp, padOp, gatherOp, selectOp,
}

// exact holds the other primitives that round nothing. XLA can see through them, or finds that they vanish.
var exact = []*primitive{
	bitcastOp, &negOp.primitive, &absOp.primitive, &maxOp.primitive, &minOp.primitive,
	&complexOp.primitive, &realOp.primitive, &imagOp.primitive,
}

// combines reports whether an instruction is a reduction or a scatter that adds or multiplies.
func (in *instr) combines() bool {
	return in.prim != callOp && len(in.regions) == 1 &&
		slices.ContainsFunc(in.regions[0].instrs, func(inner instr) bool { return arithmetic[inner.prim] != 0 && inner.typ.DType.IsInexact() })
}

// passesOn reports whether the user of an instruction's result might be merged with what made its operands.
func (f *Func) passesOn(in *instr) bool {
	if in.prim == &convertOp.primitive {
		// XLA keeps a rounding to a narrow float, since we forbid it excess precision.
		return f.instrs[in.operands[0]].typ.DType.IsFloat() && in.typ.DType.IsFloat() && in.typ.DType.Size() >= 4
	}
	return slices.Contains(movers, in.prim) || slices.Contains(exact, in.prim) || len(in.regions) == 1 && !in.combines()
}

// known marks the values that XLA could compute while it compiles. Arithmetic never gives one, since
// its known operands are fenced.
func (f *Func) known() []bool {
	known := make([]bool, len(f.instrs))
	for id := range f.instrs {
		in := &f.instrs[id]
		isArithmetic := in.typ.DType.IsInexact() && (arithmetic[in.prim] != 0 || in.combines())
		known[id] = in.prim == sizeOp ||
			in.prim != parameterOp && !isArithmetic && !slices.ContainsFunc(in.operands, func(operand int) bool { return !known[operand] })
	}
	return known
}

// needingFences marks the values whose making has to be hidden from their users.
func (f *Func) needingFences() []bool {
	known, uses, needs := f.known(), make([]use, len(f.instrs)), make([]bool, len(f.instrs))
	// An integer becomes a narrow float by way of float32. XLA would merge the two conversions, which
	// rounds once where PyTorch rounds twice, and which its code for x86 can give the wrong sign.
	narrowed := make([]bool, len(f.instrs))
	for id := len(f.instrs) - 1; id >= 0; id-- {
		in := &f.instrs[id]
		isInexact, reached := in.typ.DType.IsInexact(), uses[id]
		passed, operands := use(0), in.operands
		switch {
		case known[id]:
			// A constant is fenced before it is broadcast, while it is still one number.
			if len(operands) == 1 && slices.Contains(movers, in.prim) {
				passed = reached
			} else {
				needs[id] = reached != 0
			}
		case arithmetic[in.prim] != 0 && isInexact:
			// With no constant in sight, XLA merges a sum with nothing, and a product only with sums and functions.
			passed = arithmetic[in.prim]
			isSum := in.prim == &addOp.primitive || in.prim == &subOp.primitive
			needs[id] = reached != 0 && !isSum && (in.prim != &mulOp.primitive || reached&combined != 0)
		case in.combines():
			passed, needs[id] = combined, reached != 0
			if in.prim != scatterOp {
				// The identities stay constants, which fast reductions need.
				operands = operands[:len(operands)/2]
			}
		case f.passesOn(in):
			// A constant that pads, masks or bounds the result stays in sight, so that XLA can fold it into
			// a convolution or a matmul.
			passed = reached
			if in.prim == padOp || in.prim == selectOp || in.prim == &maxOp.primitive || in.prim == &minOp.primitive {
				operands = slices.DeleteFunc(slices.Clone(operands), func(operand int) bool { return known[operand] })
			}
		case in.prim == &convertOp.primitive:
			// XLA turns a product with a converted mask into a select, which loses NaN.
			needs[id] = reached != 0 && f.instrs[operands[0]].typ.DType == Bool
		}
		needs[id] = needs[id] || narrowed[id] && in.prim == &convertOp.primitive && f.instrs[in.operands[0]].typ.DType.IsInteger()
		if in.prim == &convertOp.primitive && in.typ.DType.IsFloat() && in.typ.DType.Size() < 4 || narrowed[id] && f.passesOn(in) {
			for _, operand := range in.operands {
				narrowed[operand] = true
			}
		}
		needs[id] = needs[id] && isInexact && in.typ.Elements() > 0
		for _, operand := range operands {
			uses[operand] |= passed
		}
	}
	return needs
}

// Fenced returns the function with fences wherever XLA could change how its floats are rounded. It has
// one more parameter, a Float32 scalar, which must be given NaN. It must have no composites. The body of
// a loop or of a called function is a part of one op, and is left as it is.
func (f *Func) Fenced() *Func {
	b, needs := &Builder{}, f.needingFences()
	values := make([]Value, len(f.instrs))
	for _, id := range f.params {
		values[id] = b.Parameter(f.instrs[id].typ)
	}
	nans := map[DType]Value{Float32: b.Parameter(Type{DType: Float32})}
	// A matmul's own result may leave the program, which spares a copy through its fence.
	unfenced := map[int]Value{}
	for id, in := range f.instrs {
		if in.prim == parameterOp || in.prim == resultOp {
			continue
		}
		b.Op = in.origin
		values[id] = b.append(in, Pick(values, in.operands)...)
		results := f.resultIDs(id)
		for _, other := range results[1:] {
			values[other] = b.append(f.instrs[other], values[id])
		}
		if x := values[id]; needs[id] {
			if in.prim == dotOp || in.prim == convolveOp || len(in.regions) > 0 {
				unfenced[id] = x
			}
			if !nans[x.DType()].Exists() {
				nans[x.DType()] = nans[Float32].Convert(x.DType())
			}
			values[id] = x.Eq(nans[x.DType()]).Select(2, x)
		}
	}
	for id, x := range unfenced {
		values[id] = x
	}
	return b.Finish(Pick(values, f.results)...)
}
