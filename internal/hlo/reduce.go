package hlo

import "slices"

var (
	reduceOp = &primitive{name: "stablehlo.reduce", render: arrays("dimensions"), pad: padReduce}
	windowOp = &primitive{name: "stablehlo.reduce_window", extents: []int{0, 3, 4}, render: func(_ *Func, in *instr) string {
		return Window{in.ints[0], in.ints[1], in.ints[2], in.ints[3], in.ints[4]}.attributes()
	}}
	// XLA rewrites a window that reaches back over a whole dimension into a parallel scan.
	scanOp = &primitive{name: "stablehlo.reduce_window", form: "scan", pad: padAlike, render: func(_ *Func, in *instr) string {
		dim, ones, zeros := in.ints[0][0], Repeat(1, len(in.typ.Dims)), Repeat(0, len(in.typ.Dims))
		return Window{With(ones, dim, in.typ.Dims[dim]), ones, ones, With(zeros, dim, in.typ.Dims[dim]-1), zeros}.attributes()
	}}
)

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { windowOp.pad = padWindow }

// Combiner merges two tuples of scalars into one. It must be associative and commutative.
type Combiner func(left, right []Value) []Value

// Binary makes a Combiner of a method such as Value.Add.
func Binary(combine func(Value, Operand) Value) Combiner {
	return func(left, right []Value) []Value { return []Value{combine(left[0], right[0])} }
}

func (b *Builder) combiner(operands []Value, combine Combiner) []*Func {
	scalars := typesOf(operands, nil)
	body := b.region(slices.Concat(scalars, scalars), func(params []Value) []Value {
		return combine(params[:len(scalars)], params[len(scalars):])
	})
	require(slices.EqualFunc(body.Results(), scalars, Type.Equal), "a combiner of %v returns %v", scalars, body.Results())
	return []*Func{body}
}

func requireReducible(operands, identities []Value) {
	require(len(operands) == len(identities), "a reduction needs one identity for each operand")
	for i, x := range operands {
		require(slices.Equal(x.Dims(), operands[0].Dims()) && identities[i].Type().Equal(Type{DType: x.DType()}),
			"%v cannot be reduced from %v beside %v", x.Type(), identities[i].Type(), operands[0].Type())
	}
}

// Reduce combines arrays of one shape along dims, which it drops.
func Reduce(operands, identities []Value, dims []int, combine Combiner) []Value {
	x := operands[0]
	x.requireDims(dims...)
	requireReducible(operands, identities)
	if len(dims) == 0 {
		return operands
	}
	in := instr{prim: reduceOp, ints: [][]int{slices.Sorted(slices.Values(dims))}, regions: x.b.combiner(operands, combine)}
	return x.b.emitMany(in, typesOf(operands, Pick(x.Dims(), Others(x.Rank(), dims...))), slices.Concat(operands, identities)...)
}

func padReduce(p *padder, in *instr, operands []Value) []Value {
	count := len(operands) / 2
	for i := range count {
		operands[i] = p.masked(in.operands[i], in.ints[0], operands[count+i])
	}
	return padAlike(p, in, operands)
}

func (x Value) reduce(identity Operand, dims []int, combine func(Value, Operand) Value) Value {
	return Reduce([]Value{x}, []Value{x.Const(identity)}, dims, Binary(combine))[0]
}

func (x Value) Sum(dims ...int) Value  { return x.reduce(0, dims, Value.Add) }
func (x Value) Prod(dims ...int) Value { return x.reduce(1, dims, Value.Mul) }
func (x Value) Any(dims ...int) Value  { return x.reduce(0, dims, Value.Or) }
func (x Value) All(dims ...int) Value  { return x.reduce(1, dims, Value.And) }
func (x Value) Amax(dims ...int) Value { return x.reduce(x.b.Lowest(x.DType()), dims, Value.Max) }
func (x Value) Amin(dims ...int) Value { return x.reduce(x.b.Greatest(x.DType()), dims, Value.Min) }

// Mean is the sum over dims, divided by their true size.
func (x Value) Mean(dims ...int) Value { return x.Sum(dims...).Div(x.Size(dims...).Convert(x.DType())) }

// AllDims returns every dimension of x.
func (x Value) AllDims() []int { return Range(0, x.Rank()) }

// Window describes a sliding window. Each list has one entry for each dimension that it slides over.
type Window struct {
	Sizes, Strides, Dilations []int
	// Low and High pad the input.
	Low, High []int
}

func (w Window) attributes() string {
	return "window_dimensions = " + array(w.Sizes) + ", window_strides = " + array(w.Strides) +
		", window_dilations = " + array(w.Dilations) + ", padding = " + paddingPairs(w.Low, w.High)
}

// reaching returns the High with which the window has at least the given places over dims.
func (w Window) reaching(places, dims []int) []int {
	high := make([]int, len(dims))
	for d := range high {
		high[d] = max((places[d]-1)*w.Strides[d]+(w.Sizes[d]-1)*w.Dilations[d]+1-w.Low[d]-dims[d], 0)
	}
	return high
}

// Places returns how many times the window fits along each of the given dimensions.
func (w Window) Places(dims []int) []int {
	for _, list := range [][]int{w.Sizes, w.Strides, w.Dilations, w.Low, w.High} {
		require(len(list) == len(dims), "the window %v does not have rank %d", w, len(dims))
	}
	places := make([]int, len(dims))
	for d, size := range dims {
		require(w.Sizes[d] > 0 && w.Strides[d] > 0 && w.Dilations[d] > 0, "the window %v is not positive", w)
		if room := w.Low[d] + size + w.High[d] - (w.Sizes[d]-1)*w.Dilations[d] - 1; room >= 0 {
			places[d] = room/w.Strides[d] + 1
		}
	}
	return places
}

// ReduceWindow combines the elements under each place of a window over the last dimensions.
func ReduceWindow(operands, identities []Value, w Window, combine Combiner) []Value {
	x := operands[0]
	requireReducible(operands, identities)
	require(len(w.Sizes) <= x.Rank() && x.Rank() > 0, "the window %v does not fit %v", w, x.Type())
	lead := func(value int, list []int) []int { return append(Repeat(value, x.Rank()-len(w.Sizes)), list...) }
	w = Window{lead(1, w.Sizes), lead(1, w.Strides), lead(1, w.Dilations), lead(0, w.Low), lead(0, w.High)}
	in := instr{prim: windowOp, ints: [][]int{w.Sizes, w.Strides, w.Dilations, w.Low, w.High}, regions: x.b.combiner(operands, combine)}
	return x.b.emitMany(in, typesOf(operands, w.Places(x.Dims())), slices.Concat(operands, identities)...)
}

// The padding takes the identity, as the window's own margins do.
func padWindow(p *padder, in *instr, operands []Value) []Value {
	p.requireFixedList(0)
	p.requireFixedList(3)
	count := len(operands) / 2
	for i := range count {
		operands[i] = p.masked(in.operands[i], operands[i].AllDims(), operands[count+i])
	}
	w := Window{Sizes: in.ints[0], Strides: in.ints[1], Dilations: in.ints[2], Low: in.ints[3]}
	w.High = w.reaching(p.paddedDims(p.id), operands[0].Dims())
	return ReduceWindow(operands[:count], operands[count:], w, func(left, right []Value) []Value {
		return left[0].b.Inline(in.regions[0], slices.Concat(left, right)...)
	})
}

// Scan returns the running combination along dim. It takes just one array, since XLA's CPU compiler dies of a long scan of several.
func (x Value) Scan(dim int, identity Operand, combine func(Value, Operand) Value) Value {
	if x.Dim(dim) <= 1 {
		return x
	}
	operands := []Value{x, x.Const(identity)}
	requireReducible(operands[:1], operands[1:])
	return x.b.emit(instr{prim: scanOp, typ: x.Type(), ints: [][]int{{dim}}, regions: x.b.combiner(operands[:1], Binary(combine))}, operands...)
}

// CumSum returns the running sum along dim.
func (x Value) CumSum(dim int) Value { return x.Scan(dim, 0, Value.Add) }
