// Package hlo is a small IR of StableHLO primitives, composites and calls. It owns their shape rules,
// their text, and the rule by which each runs on padded arrays. It knows no backend.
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
	// render writes the MLIR attributes that follow from an instruction's lists and types. Without it,
	// the instruction's own attributes are written.
	render func(f *Func, in *instr) string `key:"-"`
	// isElementwise marks those whose operands all have one type, with the result's dimensions.
	isElementwise bool
	// isComposite marks those that are no operation of MLIR. Some have a single primitive as their body.
	isComposite bool
	body        *primitive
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
	// ints holds lists of dimensions, strides and the like, which padding may change.
	ints       [][]int
	attributes Attributes
	// text holds the bytes of a constant, or the name of a composite or of what is called.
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

// Precision is the number of bfloat16 passes in a TPU's float32 matmul: one, three or six.
type Precision uint8

const (
	Default Precision = iota
	High
	Highest
)

func (p Precision) String() string { return [...]string{"DEFAULT", "HIGH", "HIGHEST"}[p] }

// Builder builds one Func.
type Builder struct {
	// Precision applies to the matmuls and convolutions built from now on.
	Precision Precision
	// Scope and Op name the origin of the instructions built from now on. Inlined ones keep their own op.
	Scope, Op string
	f         Func
	// open is the body of the loop that is being built within this function. New instructions go there.
	open *Builder
	// closure is set in such a body.
	closure *closure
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
	x := b.push(instr{prim: parameterOp, typ: t})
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
	if x.b == b {
		return x.id
	}
	if b.closure == nil || x.b == nil {
		panic("hlo: an operand of " + user + " is absent or from another function")
	}
	return b.capture(x, user)
}

func (b *Builder) append(in instr, operands ...Value) Value {
	for b.open != nil {
		b = b.open
	}
	return b.push(in, operands...)
}

func (b *Builder) push(in instr, operands ...Value) Value {
	elements := 1.0
	for _, size := range in.typ.Dims {
		elements *= float64(size)
		if size < 0 {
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
		in.typ = t
		switch {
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

// region builds the body of a reduction, a sort, a loop or a composite.
func (b *Builder) region(types []Type, body func(params []Value) []Value) *Func {
	inner := &Builder{Precision: b.Precision}
	params := make([]Value, len(types))
	for i, t := range types {
		params[i] = inner.Parameter(t)
	}
	return inner.Finish(body(params)...)
}

// TypesOf returns the type of each value.
func TypesOf(values []Value) []Type {
	types := make([]Type, len(values))
	for i, x := range values {
		types[i] = x.Type()
	}
	return types
}

// typesOf returns the element types of values, each with the given dimensions.
func typesOf(values []Value, dims []int) []Type {
	types := make([]Type, len(values))
	for i, x := range values {
		types[i] = Type{x.DType(), dims}
	}
	return types
}
