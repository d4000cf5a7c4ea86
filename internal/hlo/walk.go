package hlo

import (
	"cmp"
	"encoding/binary"
	"iter"
	"slices"
	"strings"
)

// Instr is a read-only view of one instruction.
type Instr struct {
	f  *Func
	id int
}

// Instrs visits the function's own instructions in order.
func (f *Func) Instrs() iter.Seq[Instr] {
	return func(yield func(Instr) bool) {
		for id := range f.instrs {
			if prim := f.instrs[id].prim; prim != parameterOp && prim != resultOp && !yield(Instr{f, id}) {
				return
			}
		}
	}
}

// Walk visits each instruction in order, and after each those in its regions.
func (f *Func) Walk() iter.Seq[Instr] {
	return func(yield func(Instr) bool) { f.walk(yield) }
}

func (f *Func) walk(yield func(Instr) bool) bool {
	for in := range f.Instrs() {
		if !yield(in) || slices.ContainsFunc(in.get().regions, func(region *Func) bool { return !region.walk(yield) }) {
			return false
		}
	}
	return true
}

// Needs says of each parameter whether any of some results depends on it.
func (f *Func) Needs(results []int) []bool {
	isNeeded := make([]bool, len(f.instrs))
	for _, i := range results {
		isNeeded[f.results[i]] = true
	}
	for id := len(f.instrs) - 1; id >= 0; id-- {
		for _, operand := range f.instrs[id].operands {
			isNeeded[operand] = isNeeded[operand] || isNeeded[id]
		}
	}
	return Pick(isNeeded, f.params)
}

// Producer returns the instruction that defines x, and its operands.
func (x Value) Producer() (Instr, []Value) {
	in := Instr{&x.b.f, x.id}
	operands := make([]Value, len(in.get().operands))
	for i, id := range in.get().operands {
		operands[i] = Value{x.b, id}
	}
	return in, operands
}

func (in Instr) get() *instr { return &in.f.instrs[in.id] }

// Name returns the name of a composite, such as "matmul", or of an operation, such as "stablehlo.add".
func (in Instr) Name() string {
	if in.get().prim == compositeOp {
		return in.get().text
	}
	if in.get().prim == importedOp {
		return ImportedName
	}
	return in.get().prim.name
}

func (in Instr) IsComposite() bool      { return in.get().prim.isComposite }
func (in Instr) Attributes() Attributes { return slices.Clone(in.get().attributes) }
func (in Instr) Regions() []*Func       { return slices.Clone(in.get().regions) }
func (in Instr) Operands() []Type       { return in.f.types(in.get().operands) }
func (in Instr) Results() []Type        { return in.f.types(in.f.resultIDs(in.id)) }

// Dimensions returns those that a transpose, a broadcast, a reversal, a reduction, an iota, a gather or a scatter names.
func (in Instr) Dimensions() []int { return slices.Clone(in.get().ints[0]) }

// Origin names the op that the instruction came from, after its scope.
func (in Instr) Origin() string { return in.get().origin }

// Overwrites reports whether the instruction is a scatter that replaces elements.
func (in Instr) Overwrites() bool {
	return in.get().prim == scatterOp && len(in.get().regions[0].instrs) == 2
}

// IsSum reports whether the instruction is a reduction that adds up one array, from zero.
func (in Instr) IsSum() bool {
	reduce := in.get()
	if reduce.prim != reduceOp || len(reduce.operands) != 2 {
		return false
	}
	return reduce.regions[0].adds() && in.f.instrs[reduce.operands[1]].isZero()
}

// Combination returns the name of the one operation by which a reduction of one array, or a scatter, combines two
// elements, such as "stablehlo.add". It is empty for anything else.
func (in Instr) Combination() string {
	if regions := in.get().regions; (in.get().prim == reduceOp || in.get().prim == scatterOp) && len(regions[0].instrs) == 3 {
		return regions[0].instrs[2].prim.name
	}
	return ""
}

// Int returns the value of x, if it is a constant Int32 scalar.
func (x Value) Int() (value int, isConstant bool) {
	in := &x.b.f.instrs[x.id]
	if in.prim != constantOp || !in.typ.Equal(Type{DType: Int32}) {
		return 0, false
	}
	return int(int32(binary.LittleEndian.Uint32([]byte(in.text)))), true
}

// adds reports whether a combiner is the sum of two numbers.
func (f *Func) adds() bool { return len(f.instrs) == 3 && f.instrs[2].prim == &addOp.primitive }

func (in *instr) isZero() bool { return in.prim == constantOp && strings.Trim(in.text, "\x00") == "" }

// isZero reports whether x is a constant zero, however it has been broadcast or converted.
func (x Value) isZero() bool {
	in, operands := x.Producer()
	if prim := in.get().prim; prim == broadcastOp || prim == reshapeOp || prim == &convertOp.primitive {
		return operands[0].isZero()
	}
	return in.get().isZero()
}

// Repeat builds an instruction with one result again, on operands of the same dimensions, and gives the
// result a dtype. A matmul or a convolution takes the builder's precision.
func (in Instr) Repeat(dtype DType, operands ...Value) Value {
	b, repeated := operands[0].b, *in.get()
	repeated.typ.DType = dtype
	if in.Overwrites() {
		repeated.regions = b.combiner(operands[:1], Binary(Replace))
	}
	if repeated.attributes.Has(precisionAttribute) {
		repeated.attributes = b.precision()
	}
	return b.emit(repeated, operands...)
}

// Body builds the body of a composite on the given operands, with a rewrite applied to what it holds.
func (in Instr) Body(operands []Value, replace Rewrite) []Value {
	b, composite := operands[0].b, *in.get()
	if composite.prim == compositeOp {
		return b.inlineWith(composite.regions[0], operands, replace)
	}
	composite.prim = composite.prim.body
	return []Value{b.append(composite, operands...)}
}

// Rewrite returns the values that are to stand for an instruction's results, or nil to keep it. The
// operands belong to the function being built.
type Rewrite func(in Instr, operands []Value) []Value

// Rewritten returns f with a rewrite applied to each instruction. It enters loops and called functions,
// but leaves the body of a composite to the rewrite.
func (f *Func) Rewritten(replace Rewrite) *Func {
	b := &Builder{}
	params := make([]Value, len(f.params))
	for i, t := range f.Params() {
		params[i] = b.Parameter(t)
	}
	return b.Finish(b.inlineWith(f, params, replace)...)
}

// Inline copies f's body into the function being built, and returns its results.
func (b *Builder) Inline(f *Func, args ...Value) []Value { return b.inlineWith(f, args, nil) }

func (f *Func) requireArguments(args []Value) {
	require(len(args) == len(f.params), "a function of %d parameters got %d arguments", len(f.params), len(args))
	for i, id := range f.params {
		if want := f.instrs[id].typ; !args[i].Type().Equal(want) {
			require(false, "argument %d is %v, not %v", i, args[i].Type(), want)
		}
	}
}

func (b *Builder) inlineWith(f *Func, args []Value, replace Rewrite) []Value {
	f.requireArguments(args)
	values, outerOp := make([]Value, len(f.instrs)), b.Op
	for i, id := range f.params {
		values[id] = args[i]
	}
	for id, in := range f.instrs {
		if values[id].Exists() {
			continue
		}
		operands := Pick(values, in.operands)
		if replace != nil && in.prim != resultOp {
			b.Op = cmp.Or(in.origin, outerOp)
			if results := replace(Instr{f, id}, operands); results != nil {
				requireResults(Instr{f, id}, results)
				copy(values[id:], results)
				continue
			}
			if in.prim == whileOp || in.prim == callOp {
				in.regions = slices.Clone(in.regions)
				for i, region := range in.regions {
					in.regions[i] = region.Rewritten(replace)
				}
			}
		}
		values[id] = b.append(in, operands...)
	}
	b.Op = outerOp
	return Pick(values, f.results)
}

func requireResults(in Instr, results []Value) {
	if !slices.EqualFunc(TypesOf(results), in.Results(), Type.Equal) {
		require(false, "what stands for %s gives %v, not %v", in.Name(), TypesOf(results), in.Results())
	}
}
