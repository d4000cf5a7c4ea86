package hlo

import "slices"

var (
	// A slice keeps starts and strides. Its limits follow from its type, so they may vary with it.
	sliceOp = &primitive{name: "stablehlo.slice", extents: []int{0}, render: func(_ *Func, in *instr) string {
		starts, strides := in.ints[0], in.ints[1]
		limits := make([]int, len(starts))
		for d, size := range in.typ.Dims {
			limits[d] = starts[d] + (size-1)*strides[d] + 1
		}
		return "start_indices = " + array(starts) + ", limit_indices = " + array(limits) + ", strides = " + array(strides)
	}}
	dynamicSliceOp = &primitive{name: "stablehlo.dynamic_slice", render: func(_ *Func, in *instr) string {
		return "slice_sizes = " + array(in.typ.Dims)
	}}
	updateOp = &primitive{name: "stablehlo.dynamic_update_slice"}
	concatOp = &primitive{name: "stablehlo.concatenate", render: axis("dimension")}
	padOp    = &primitive{name: "stablehlo.pad", extents: []int{0, 1}, render: arrays("edge_padding_low", "edge_padding_high", "interior_padding")}
)

// These rules build their own primitives, so Go cannot initialise them together.
func init() {
	sliceOp.pad, dynamicSliceOp.pad, updateOp.pad = padSlice, padDynamicSlice, padUpdate
	concatOp.pad, padOp.pad = padConcat, padPad
}

// Slice takes counts[d] elements along each dimension, from starts[d], strides[d] apart.
func (x Value) Slice(starts, counts, strides []int) Value {
	fits := len(starts) == x.Rank() && len(counts) == x.Rank() && len(strides) == x.Rank()
	for d, size := range x.Dims() {
		fits = fits && starts[d] >= 0 && strides[d] > 0 && (counts[d] == 0 || starts[d]+(counts[d]-1)*strides[d] < size)
	}
	require(fits, "%v has no %v elements from %v in strides of %v", x.Type(), counts, starts, strides)
	if slices.Equal(counts, x.Dims()) {
		return x
	}
	return x.b.emit(instr{prim: sliceOp, typ: Type{x.DType(), counts}, ints: [][]int{starts, strides}}, x)
}

// Narrow takes count elements along one dimension.
func (x Value) Narrow(dim, start, count int) Value {
	x.requireDims(dim)
	return x.Slice(With(Repeat(0, x.Rank()), dim, start), With(x.Dims(), dim, count), Repeat(1, x.Rank()))
}

// At takes one position along dim, and drops that dimension.
func (x Value) At(dim, index int) Value { return x.Narrow(dim, index, 1).Squeeze(dim) }

func padSlice(p *padder, in *instr, operands []Value) []Value {
	x, starts, counts, strides := operands[0], slices.Clone(in.ints[0]), p.paddedDims(p.id), in.ints[1]
	for d := range counts {
		span := (counts[d]-1)*strides[d] + 1
		switch start, moves := p.attribute(0, d); {
		case !moves:
			x = x.Resize(With(x.Dims(), d, max(x.Dim(d), starts[d]+span)))
		case p.varies(p.id, d):
			x, starts[d] = shifted(x, d, start, span), 0
		default:
			x, starts[d] = x.DynamicNarrow(d, start, span), 0
		}
	}
	return []Value{x.Slice(starts, counts, strides)}
}

// shifted returns count elements from start along dim. Those past the end of x are arbitrary.
func shifted(x Value, dim int, start Value, count int) Value {
	starts := x.startsAlong(dim, start)
	return x.Resize(With(x.Dims(), dim, x.Dim(dim)+count)).DynamicSlice(starts, With(x.Dims(), dim, count))
}

// startsAlong returns start indices that are zero except along dim.
func (x Value) startsAlong(dim int, start Value) []Value {
	x.requireDims(dim)
	starts := slices.Repeat([]Value{start.Const(0)}, x.Rank())
	starts[dim] = start
	return starts
}

func (x Value) requireBox(starts []Value, counts []int) {
	fits := len(starts) == x.Rank() && len(counts) == x.Rank()
	for d, size := range x.Dims() {
		fits = fits && counts[d] <= size && starts[d].Type().Equal(Type{DType: Int32})
	}
	require(fits, "%v has no box of %v at Int32 starts", x.Type(), counts)
}

// DynamicSlice takes a box at run-time Int32 starts, which must keep it inside x.
func (x Value) DynamicSlice(starts []Value, counts []int) Value {
	x.requireBox(starts, counts)
	if slices.Equal(counts, x.Dims()) {
		return x
	}
	return x.b.emit(instr{prim: dynamicSliceOp, typ: Type{x.DType(), counts}}, append([]Value{x}, starts...)...)
}

// DynamicNarrow is DynamicSlice along one dimension.
func (x Value) DynamicNarrow(dim int, start Value, count int) Value {
	return x.DynamicSlice(x.startsAlong(dim, start), With(x.Dims(), dim, count))
}

// mayOverrun reports whether a dimension of a box has grown by padding, and may so reach past the end of its array. One that
// shares the array's variable spans all of it.
func (p *padder) mayOverrun(box, array, dim int) bool {
	return p.varies(box, dim) && p.Variables[p.starts[box]+dim] != p.Variables[p.starts[array]+dim]
}

// The array is extended, so that XLA does not clamp the starts of such a box.
func padDynamicSlice(p *padder, in *instr, operands []Value) []Value {
	dims, counts := slices.Clone(operands[0].Dims()), p.paddedDims(p.id)
	for d, size := range counts {
		if p.mayOverrun(p.id, in.operands[0], d) {
			dims[d] += size
		}
	}
	return []Value{operands[0].Resize(dims).DynamicSlice(operands[1:], counts)}
}

// Update returns x with a box replaced, at run-time Int32 starts that must keep it inside x.
func (x Value) Update(box Value, starts []Value) Value {
	x.requireBox(starts, box.Dims())
	require(box.DType() == x.DType(), "%v cannot be written into %v", box.Type(), x.Type())
	switch {
	case box.IsEmpty():
		return x
	case box.Type().Equal(x.Type()):
		return box
	}
	return x.b.emit(instr{prim: updateOp, typ: x.Type()}, append([]Value{x, box}, starts...)...)
}

// UpdateAlong is Update with a box that starts at zero except along dim.
func (x Value) UpdateAlong(dim int, box, start Value) Value {
	return x.Update(box, x.startsAlong(dim, start))
}

// The box's padding must not overwrite anything, so it takes the values that are already there. Where it would reach past
// the end, the box starts earlier and its elements are shifted. To extend the array instead would copy all of it.
func padUpdate(p *padder, in *instr, operands []Value) []Value {
	x, box, starts := operands[0], operands[1], slices.Clone(operands[2:])
	shifts := make([]Value, box.Rank())
	for d, start := range operands[2:] {
		if size := min(box.Dim(d), x.Dim(d)); p.mayOverrun(in.operands[1], in.operands[0], d) {
			starts[d], box = start.Min(x.Dim(d)-size), box.Resize(With(box.Dims(), d, size))
			shifts[d] = start.Sub(starts[d])
			box = box.Pad(0, With(make([]int, box.Rank()), d, size), nil, nil).DynamicNarrow(d, p.b.Int(Int32, size).Sub(shifts[d]), size)
		}
	}
	old := x.DynamicSlice(starts, box.Dims())
	for d, shift := range shifts {
		if shift.Exists() {
			box = box.Iota(d).Ge(shift).And(box.Iota(d).Lt(shift.Add(p.size(in.operands[1], d)))).Select(box, old)
		}
	}
	return []Value{x.Update(box, starts)}
}

// Concat joins arrays along dim.
func Concat(dim int, parts ...Value) Value {
	first, total := parts[0], 0
	for _, x := range parts {
		require(x.Type().Equal(Type{first.DType(), With(first.Dims(), dim, x.Dim(dim))}),
			"%v and %v do not join along dimension %d", first.Type(), x.Type(), dim)
		total += x.Dim(dim)
	}
	parts = slices.DeleteFunc(slices.Clone(parts), Value.IsEmpty)
	if len(parts) == 1 {
		return parts[0]
	}
	return first.b.emit(instr{prim: concatOp, typ: Type{first.DType(), With(first.Dims(), dim, total)}, ints: [][]int{{dim}}}, parts...)
}

// Stack joins arrays along a new dimension.
func Stack(dim int, parts ...Value) Value {
	slabs := make([]Value, len(parts))
	for i, x := range parts {
		slabs[i] = x.Unsqueeze(dim)
	}
	return Concat(dim, slabs...)
}

// Each part is written where the true elements of those before it end, over their padding. So a
// part of fixed size is appended in place, if the first part has the room.
func padConcat(p *padder, in *instr, operands []Value) []Value {
	dim, slack := in.ints[0][0], 0
	if !slices.ContainsFunc(in.operands[:len(operands)-1], func(id int) bool { return p.varies(id, dim) }) {
		return []Value{Concat(dim, operands...)}
	}
	for i, id := range in.operands {
		if i > 0 && p.varies(id, dim) {
			slack = max(slack, operands[i].Dim(dim))
		}
	}
	dims := p.paddedDims(p.id)
	joined, end := operands[0].Resize(With(dims, dim, dims[dim]+slack)), p.size(in.operands[0], dim)
	for i := 1; i < len(operands); i++ {
		joined, end = joined.UpdateAlong(dim, operands[i], end), end.Add(p.size(in.operands[i], dim))
	}
	return []Value{joined}
}

// Pad adds low and high elements at the ends of each dimension, and interior ones between
// neighbours. Negative low and high remove elements, and a nil list stands for zeros.
func (x Value) Pad(value Operand, low, high, interior []int) Value {
	fill, amounts := x.Const(value), [][]int{low, high, interior}
	require(fill.Type().Equal(Type{DType: x.DType()}), "%v cannot pad %v", fill.Type(), x.Type())
	changes := false
	for i := range amounts {
		if amounts[i] == nil {
			amounts[i] = Repeat(0, x.Rank())
		}
		require(len(amounts[i]) == x.Rank(), "%v cannot be padded by %v", x.Type(), amounts[i])
		changes = changes || slices.ContainsFunc(amounts[i], func(n int) bool { return n != 0 })
	}
	dims := make([]int, x.Rank())
	for d, size := range x.Dims() {
		require(amounts[2][d] >= 0, "interior padding is negative")
		dims[d] = amounts[0][d] + size + max(size-1, 0)*amounts[2][d] + amounts[1][d]
	}
	switch {
	case !changes:
		return x
	case x.IsEmpty():
		return fill.BroadcastTo(dims)
	}
	return x.b.emit(instr{prim: padOp, typ: Type{x.DType(), dims}, ints: amounts}, x, fill)
}

// Resize crops x, or extends it with zeros, at the end of each dimension.
func (x Value) Resize(dims []int) Value {
	if slices.Equal(dims, x.Dims()) {
		return x
	}
	require(len(dims) == x.Rank(), "%v cannot be resized to %v", x.Type(), dims)
	high := make([]int, len(dims))
	for d := range dims {
		high[d] = dims[d] - x.Dim(d)
	}
	return x.Pad(0, nil, high, nil)
}

// The padding becomes fill, so the true amount at the far end does not matter.
func padPad(p *padder, in *instr, operands []Value) []Value {
	fill, dims := operands[1], p.paddedDims(p.id)
	x := p.masked(in.operands[0], operands[0].AllDims(), fill).Pad(fill, nil, nil, in.ints[2])
	for d, size := range dims {
		along := func(amount int) []int { return With(Repeat(0, len(dims)), d, amount) }
		if low, moves := p.attribute(0, d); moves {
			x = x.Pad(fill, along(size), along(size), nil).DynamicNarrow(d, low.Neg().Add(size), size)
		} else {
			x = x.Pad(fill, along(in.ints[0][d]), along(size-in.ints[0][d]-x.Dim(d)), nil)
		}
	}
	return []Value{x}
}
