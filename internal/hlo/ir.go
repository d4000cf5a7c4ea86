// Package hlo is a small IR of StableHLO primitives. It owns their shape rules, their text, and the
// rule by which each runs on padded arrays.
//
// Builder methods panic with a *ShapeError when their operands do not fit, so a finished Func is
// well formed. Whoever builds from users' input recovers that panic.
package hlo

import (
	"cmp"
	"fmt"
	"slices"
)

// ShapeError says which primitive's operands did not fit.
type ShapeError struct{ Message string }

func (e *ShapeError) Error() string { return e.Message }

func require(ok bool, format string, args ...any) {
	if !ok {
		panic(&ShapeError{fmt.Sprintf(format, args...)})
	}
}

// primitive is one kind of instruction, with its rules.
type primitive struct {
	// name is the MLIR operation.
	name string
	// form tells apart the primitives that share an operation. With the name, it stands for the two
	// functions in a key.
	form string
	// attributes renders the MLIR attributes. It may be nil.
	attributes func(f *Func, in *instr) string `key:"-"`
	// extents says which of an instruction's lists of ints follow from sizes.
	extents []int
	// pad rebuilds the instruction on padded operands. Its results are then cropped or extended to fit.
	pad func(p *padder, in *instr, operands []Value) []Value `key:"-"`
}

// instr is one instruction. With n results it defines the n ids that start at its own position:
// the n-1 instructions after it are placeholders that hold the other results' types.
type instr struct {
	prim     *primitive
	typ      Type
	operands []int
	// ints holds lists of dimensions, strides and the like; text holds any other attribute.
	ints    [][]int
	text    string
	regions []*Func
	// origin names the op that the instruction came from, for profilers.
	origin string
}

var (
	parameterOp = &primitive{name: "parameter"}
	resultOp    = &primitive{name: "result"}
)

// Func is a finished function. It is immutable, and so safe to share between goroutines.
type Func struct {
	instrs  []instr
	params  []int
	results []int
}

// Params returns the types of the parameters.
func (f *Func) Params() []Type { return f.types(f.params) }

// Results returns the types of the results.
func (f *Func) Results() []Type { return f.types(f.results) }

func (f *Func) types(ids []int) []Type {
	types := make([]Type, len(ids))
	for i, id := range ids {
		types[i] = f.instrs[id].typ
	}
	return types
}

// resultIDs returns the ids that the instruction at id defines.
func (f *Func) resultIDs(id int) []int {
	end := id + 1
	for end < len(f.instrs) && f.instrs[end].prim == resultOp {
		end++
	}
	return Range(id, end)
}

// Precision is the number of bfloat16 passes in a TPU's float32 product: one, three or six.
type Precision uint8

const (
	Default Precision = iota
	High
	Highest
)

func (p Precision) String() string { return [...]string{"DEFAULT", "HIGH", "HIGHEST"}[p] }

// Builder builds one Func.
type Builder struct {
	// Precision applies to the products and convolutions built from now on.
	Precision Precision
	// Scope and Op name the origin of the instructions built from now on. Inlined ones keep their own op.
	Scope, Op string
	f         Func
}

// Value is an array in the function being built. The zero Value stands for an absent one.
type Value struct {
	b  *Builder
	id int
}

func (x Value) Exists() bool      { return x.b != nil }
func (x Value) Builder() *Builder { return x.b }
func (x Value) Type() Type        { return x.b.f.instrs[x.id].typ }
func (x Value) DType() DType      { return x.Type().DType }
func (x Value) Dims() []int       { return x.Type().Dims }
func (x Value) Rank() int         { return len(x.Dims()) }
func (x Value) IsEmpty() bool     { return x.Type().Elements() == 0 }

// Dim returns one size, for use in shapes. To compute with a size, use Size.
func (x Value) Dim(d int) int {
	x.requireDims(d)
	return x.Dims()[d]
}

// requireDims checks that dims are distinct dimensions of x.
func (x Value) requireDims(dims ...int) {
	for i, d := range dims {
		require(d >= 0 && d < x.Rank() && !slices.Contains(dims[:i], d), "%v are not distinct dimensions of %v", dims, x.Type())
	}
}

// Parameter adds a parameter after those already added.
func (b *Builder) Parameter(t Type) Value {
	x := b.append(instr{prim: parameterOp, typ: t})
	b.f.params = append(b.f.params, x.id)
	return x
}

// idOf returns the id of a value of this builder. Any other value is a mistake in the calling code,
// and not in a user's shapes, so the panic is no ShapeError.
//
// The comparison must not become an argument of require. Go's compiler for amd64 would keep one of
// the two pointers in an integer slot while it prepares the other arguments. A builder may lie on
// the stack, and if the stack moves just then, that slot is left with the old address.
func (b *Builder) idOf(x Value, user string) int {
	if x.b != b {
		panic("hlo: an operand of " + user + " is absent or from another function")
	}
	return x.id
}

func (b *Builder) append(in instr, operands ...Value) Value {
	elements := 1.0
	for _, size := range in.typ.Dims {
		if elements *= float64(size); size < 0 {
			require(false, "%s has the negative size %d", in.prim.name, size)
		}
	}
	// XLA aborts when a size in bytes overflows.
	if in.typ.DType == Invalid || elements >= 1<<56 {
		require(false, "%s cannot give %v", in.prim.name, in.typ)
	}
	in.origin = b.Scope + cmp.Or(in.origin, b.Op)
	in.operands = make([]int, len(operands))
	for i, x := range operands {
		in.operands[i] = b.idOf(x, in.prim.name)
	}
	b.f.instrs = append(b.f.instrs, in)
	return Value{b, len(b.f.instrs) - 1}
}

// emit adds an instruction. An empty result needs no computing, which spares XLA its corner cases.
func (b *Builder) emit(in instr, operands ...Value) Value {
	if in.typ.Elements() == 0 {
		return b.append(instr{prim: constantOp, typ: in.typ})
	}
	return b.append(in, operands...)
}

// emitMany adds an instruction with one result of each type.
func (b *Builder) emitMany(in instr, types []Type, operands ...Value) []Value {
	results := make([]Value, len(types))
	allEmpty := !slices.ContainsFunc(types, func(t Type) bool { return t.Elements() > 0 })
	for i, t := range types {
		switch in.typ = t; {
		case allEmpty:
			results[i] = b.emit(in)
		case i == 0:
			results[i] = b.append(in, operands...)
		default:
			results[i] = b.append(instr{prim: resultOp, typ: t}, results[0])
		}
	}
	return results
}

// Finish returns the function that computes results, without the instructions that they do not need.
func (b *Builder) Finish(results ...Value) *Func {
	instrs := b.f.instrs
	live := make([]bool, len(instrs))
	for _, x := range results {
		live[b.idOf(x, "return")] = true
	}
	for id := len(instrs) - 1; id >= 0; id-- {
		if live[id] {
			for _, operand := range instrs[id].operands {
				live[operand] = true
			}
		}
	}
	f := &Func{}
	renamed := make([]int, len(instrs))
	for id, in := range instrs {
		if live[id] || in.prim == parameterOp || in.prim == resultOp && live[in.operands[0]] {
			renamed[id] = len(f.instrs)
			in.operands = Pick(renamed, in.operands)
			f.instrs = append(f.instrs, in)
		}
	}
	f.params = Pick(renamed, b.f.params)
	for _, x := range results {
		f.results = append(f.results, renamed[x.id])
	}
	return f
}

// Inline copies f's body into the function being built, and returns its results.
func (b *Builder) Inline(f *Func, args ...Value) []Value { return b.inlineWith(f, args, nil) }

// rewrite returns what is to stand for an instruction, or the zero Value to keep it.
type rewrite func(in instr, operands []Value) Value

// rewritten returns f with a rewrite applied to each instruction, within loops too.
func (f *Func) rewritten(replace rewrite) *Func {
	b := &Builder{}
	params := make([]Value, len(f.params))
	for i, t := range f.Params() {
		params[i] = b.Parameter(t)
	}
	return b.Finish(b.inlineWith(f, params, replace)...)
}

func (b *Builder) inlineWith(f *Func, args []Value, replace rewrite) []Value {
	require(len(args) == len(f.params), "a function of %d parameters got %d arguments", len(f.params), len(args))
	values := make([]Value, len(f.instrs))
	for i, id := range f.params {
		if want := f.instrs[id].typ; !args[i].Type().Equal(want) {
			require(false, "argument %d is %v, not %v", i, args[i].Type(), want)
		}
		values[id] = args[i]
	}
	for id, in := range f.instrs {
		if in.prim == parameterOp {
			continue
		}
		operands := Pick(values, in.operands)
		if replace != nil {
			if b.Op = in.origin; in.prim == whileOp {
				in.regions = []*Func{in.regions[0], in.regions[1].rewritten(replace)}
			}
			values[id] = replace(in, operands)
		}
		if !values[id].Exists() {
			values[id] = b.append(in, operands...)
		}
	}
	return Pick(values, f.results)
}

// region builds the body of a reduction, a sort or a loop.
func (b *Builder) region(types []Type, body func(params []Value) []Value) *Func {
	inner := &Builder{Precision: b.Precision}
	params := make([]Value, len(types))
	for i, t := range types {
		params[i] = inner.Parameter(t)
	}
	return inner.Finish(body(params)...)
}

// typesOf returns the element types of values, each with the given dimensions.
func typesOf(values []Value, dims []int) []Type {
	types := make([]Type, len(values))
	for i, x := range values {
		types[i] = Type{x.DType(), dims}
	}
	return types
}
