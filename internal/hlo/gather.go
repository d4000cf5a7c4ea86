package hlo

import (
	"fmt"
	"slices"
)

var (
	gatherOp = &primitive{name: "stablehlo.gather", pad: padGather, render: func(f *Func, in *instr) string {
		sizes := slices.Clone(f.instrs[in.operands[0]].typ.Dims)
		for _, d := range in.ints[0] {
			sizes[d] = 1
		}
		places := len(f.instrs[in.operands[1]].typ.Dims) - 1
		return fmt.Sprintf("dimension_numbers = #stablehlo.gather<offset_dims = %s, collapsed_slice_dims = %[2]s, "+
			"start_index_map = %[2]s, index_vector_dim = %d>, slice_sizes = %s",
			bracketed(Range(places, len(in.typ.Dims))), bracketed(in.ints[0]), places, array(sizes))
	}}
	scatterOp = &primitive{name: "stablehlo.scatter", pad: padScatter, render: func(f *Func, in *instr) string {
		places := len(f.instrs[in.operands[1]].typ.Dims) - 1
		return fmt.Sprintf("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = %s, inserted_window_dims = %[2]s, "+
			"scatter_dims_to_operand_dims = %[2]s, index_vector_dim = %d>",
			bracketed(Range(places, len(f.instrs[in.operands[2]].typ.Dims))), bracketed(in.ints[0]), places)
	}}
)

// addressed returns the stacked indices, and the shape of the slices of x that they address.
func (x Value) addressed(dims []int, indices []Value) (Value, []int) {
	x.requireDims(dims...)
	require(len(dims) > 0 && len(dims) == len(indices) && slices.IsSorted(dims), "%d indices cannot address dimensions %v", len(indices), dims)
	indices = Broadcast(indices...)
	require(indices[0].DType() == Int32 || indices[0].DType() == Int64, "indices cannot be %v", indices[0].DType())
	return Stack(indices[0].Rank(), indices...), slices.Concat(indices[0].Dims(), Pick(x.Dims(), Others(x.Rank(), dims...)))
}

// Gather reads x at indices, one array for each of the rising dims. The result has the indices'
// broadcast shape, then the other dimensions of x. An index out of range is clamped.
func (x Value) Gather(dims []int, indices ...Value) Value {
	places, shape := x.addressed(dims, indices)
	if x.IsEmpty() {
		return x.b.Zeros(x.DType(), shape...)
	}
	return x.b.emit(instr{prim: gatherOp, typ: Type{x.DType(), shape}, ints: [][]int{dims}}, x, places)
}

// An index out of range is clamped to the true size, not the padded one.
func padGather(p *padder, in *instr, operands []Value) []Value {
	p.requireFixed(in.operands[1], -1)
	if source, places := in.operands[0], operands[1]; p.variesAny(source, in.ints[0]) {
		var sizes []Value
		for _, d := range in.ints[0] {
			sizes = append(sizes, p.size(source, d))
		}
		operands[1] = places.Min(Stack(0, sizes...).Sub(1).Convert(places.DType()))
	}
	return padAlike(p, in, operands)
}

// Replace is the way to Scatter that overwrites.
func Replace(_ Value, update Operand) Value { return update.(Value) }

// Scatter combines updates into the places that Gather would read. Updates broadcast to Gather's
// shape. One whose index is out of range is dropped.
func (x Value) Scatter(dims []int, indices []Value, updates Value, combine func(Value, Operand) Value) Value {
	places, shape := x.addressed(dims, indices)
	require(updates.DType() == x.DType(), "%v cannot be scattered into %v", updates.Type(), x.Type())
	updates = updates.BroadcastTo(shape)
	if updates.IsEmpty() {
		return x
	}
	in := instr{prim: scatterOp, typ: x.Type(), ints: [][]int{dims}, regions: x.b.combiner([]Value{x}, Binary(combine))}
	return x.b.emit(in, x, places, updates)
}

// Updates in the padding get an index that is out of range, and so are dropped.
func padScatter(p *padder, in *instr, operands []Value) []Value {
	p.requireFixed(in.operands[1], -1)
	operands[1] = p.masked(in.operands[1], operands[1].AllDims(), -1)
	return padAlike(p, in, operands)
}

// AddedTo returns sum plus x. If x adds some updates to zeros, they are added to the sum instead, so that the
// work grows with the updates and not with the array.
func (x Value) AddedTo(sum Value) Value {
	in, operands := x.Producer()
	switch {
	case in.get().prim == reshapeOp:
		return operands[0].AddedTo(sum.Reshape(operands[0].Dims()...)).Reshape(sum.Dims()...)
	case in.get().prim == scatterOp && in.get().regions[0].adds() && operands[0].isZero() && x.DType() == sum.DType():
		return sum.b.emit(*in.get(), sum, operands[1], operands[2])
	}
	return sum.Add(x.Convert(sum.DType()))
}

// Unless returns earlier if a scalar condition holds, and otherwise x. If x is a scatter into earlier,
// its updates are dropped instead, so that it stays in place and costs no pass over the whole array.
func (x Value) Unless(condition, earlier Value) Value {
	source := func(x Value) Value {
		if in := &x.b.f.instrs[x.id]; in.prim == reshapeOp {
			return Value{x.b, in.operands[0]}
		}
		return x
	}
	scatter := x.b.f.instrs[source(x).id]
	if scatter.prim != scatterOp || source(Value{x.b, scatter.operands[0]}).id != source(earlier).id {
		return condition.Select(earlier, x)
	}
	into, places, updates := Value{x.b, scatter.operands[0]}, Value{x.b, scatter.operands[1]}, Value{x.b, scatter.operands[2]}
	return x.b.emit(scatter, into, condition.Select(-1, places), updates).Reshape(x.Dims()...)
}
