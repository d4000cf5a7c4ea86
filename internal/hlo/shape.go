package hlo

import "slices"

var (
	broadcastOp = &primitive{name: "stablehlo.broadcast_in_dim", render: arrays("broadcast_dimensions"), pad: padAlike}
	transposeOp = &primitive{name: "stablehlo.transpose", render: arrays("permutation"), pad: padAlike}
	reshapeOp   = &primitive{name: "stablehlo.reshape"}
	reverseOp   = &primitive{name: "stablehlo.reverse", render: arrays("dimensions")}
)

// These rules build their own primitive, so Go cannot initialise them with it.
func init() { reshapeOp.pad, reverseOp.pad = padReshape, padReverse }

// BroadcastDims returns the dimensions to which NumPy would broadcast the given ones.
func BroadcastDims(shapes ...[]int) []int {
	var dims []int
	for _, shape := range shapes {
		if len(shape) > len(dims) {
			dims = append(Repeat(1, len(shape)-len(dims)), dims...)
		}
		tail := dims[len(dims)-len(shape):]
		for d, size := range shape {
			require(tail[d] == 1 || size == 1 || size == tail[d], "the shapes %v do not broadcast", shapes)
			if size != 1 {
				tail[d] = size
			}
		}
	}
	return dims
}

// Broadcast gives values their common shape.
func Broadcast(values ...Value) []Value {
	shapes := make([][]int, len(values))
	for i, x := range values {
		shapes[i] = x.Dims()
	}
	dims := BroadcastDims(shapes...)
	results := make([]Value, len(values))
	for i, x := range values {
		results[i] = x.BroadcastTo(dims)
	}
	return results
}

// BroadcastTo repeats x to fill dims, with which its last dimensions align.
func (x Value) BroadcastTo(dims []int) Value {
	return x.BroadcastIn(dims, Range(len(dims)-x.Rank(), len(dims))...)
}

// BroadcastIn repeats x to fill dims. Dimension i of x becomes dimension at[i], in rising order.
func (x Value) BroadcastIn(dims []int, at ...int) Value {
	fits := len(at) == x.Rank()
	for i, d := range at {
		fits = fits && d >= 0 && d < len(dims) && (i == 0 || d > at[i-1]) && (x.Dim(i) == 1 || x.Dim(i) == dims[d])
	}
	if !fits {
		require(false, "%v does not broadcast to %v", x.Type(), dims)
	}
	if slices.Equal(x.Dims(), dims) {
		return x
	}
	return x.b.emit(instr{prim: broadcastOp, typ: Type{x.DType(), dims}, ints: [][]int{at}}, x)
}

// Transpose makes dimension order[i] of x the result's dimension i.
func (x Value) Transpose(order ...int) Value {
	x.requireDims(order...)
	require(len(order) == x.Rank(), "%v is no permutation of rank %d", order, x.Rank())
	if slices.IsSorted(order) {
		return x
	}
	return x.b.emit(instr{prim: transposeOp, typ: Type{x.DType(), Pick(x.Dims(), order)}, ints: [][]int{order}}, x)
}

// MoveDim moves one dimension, and keeps the order of the others.
func (x Value) MoveDim(from, to int) Value {
	x.requireDims(to)
	return x.Transpose(slices.Insert(Others(x.Rank(), from), to, from)...)
}

// Reshape gives the same elements, in row-major order, other dimensions.
func (x Value) Reshape(dims ...int) Value {
	if slices.Equal(x.Dims(), dims) {
		return x
	}
	require(Product(dims) == x.Type().Elements(), "%v cannot take the shape %v", x.Type(), dims)
	if in := x.b.f.instrs[x.id]; in.prim == reshapeOp {
		return Value{x.b, in.operands[0]}.Reshape(dims...)
	}
	return x.b.emit(instr{prim: reshapeOp, typ: Type{x.DType(), dims}}, x)
}

// Flatten reshapes x to one dimension.
func (x Value) Flatten() Value { return x.Reshape(x.Type().Elements()) }

// Unsqueeze inserts dimensions of size one, at the given positions of the result.
func (x Value) Unsqueeze(at ...int) Value {
	dims := slices.Clone(x.Dims())
	for _, d := range slices.Sorted(slices.Values(at)) {
		require(d >= 0 && d <= len(dims), "%v has no place %d", x.Type(), d)
		dims = slices.Insert(dims, d, 1)
	}
	return x.Reshape(dims...)
}

// Squeeze removes dimensions of size one.
func (x Value) Squeeze(dims ...int) Value {
	return x.Reshape(Pick(x.Dims(), Others(x.Rank(), dims...))...)
}

// Reverse reverses the order of elements along dims.
func (x Value) Reverse(dims ...int) Value {
	x.requireDims(dims...)
	if len(dims) == 0 {
		return x
	}
	return x.b.emit(instr{prim: reverseOp, typ: x.Type(), ints: [][]int{dims}}, x)
}

// Reversing puts the padding first, so the result is shifted back by its length.
func padReverse(p *padder, in *instr, operands []Value) []Value {
	x := operands[0].Reverse(in.ints[0]...)
	for _, d := range in.ints[0] {
		if p.varies(in.operands[0], d) {
			x = shifted(x, d, p.size(in.operands[0], d).Neg().Add(x.Dim(d)), x.Dim(d))
		}
	}
	return []Value{x}
}

// A reshape is cut into groups of dimensions that hold the same elements before and after. A group
// in which only the first dimension varies keeps its padding at the end. Any other is compacted.
func padReshape(p *padder, in *instr, operands []Value) []Value {
	x, source := operands[0], in.operands[0]
	target, at := p.paddedDims(p.id), 0
	if !p.variesAny(source, x.AllDims()) && !p.variesAny(p.id, Range(0, len(target))) {
		return []Value{x.Reshape(target...)}
	}
	for _, group := range p.reshapeGroups(source, p.id) {
		from, to := group[0], group[1]
		before, after := x.Dims()[:at], x.Dims()[at+len(from):]
		x = x.Reshape(slices.Concat(before, []int{Product(x.Dims()[at : at+len(from)])}, after)...)
		if p.variesInside(source, from) || p.variesInside(p.id, to) {
			x = x.Gather([]int{at}, p.compaction(source, from, p.id, to))
			x = x.Transpose(slices.Concat(Range(len(to), len(to)+at), Range(0, len(to)), Range(len(to)+at, x.Rank()))...)
		} else {
			sizes := Pick(target, to)
			x = x.Resize(With(x.Dims(), at, Product(sizes))).Reshape(slices.Concat(before, sizes, after)...)
		}
		at += len(to)
	}
	return []Value{x}
}

// reshapeGroups pairs runs of dimensions that hold equally many elements, and vary on both sides or
// on neither. A coincidence of sizes may pair them wrongly, which Padded.Serves then finds.
func (p *padder) reshapeGroups(source, target int) (groups [][2][]int) {
	fromDims, toDims := p.f.instrs[source].typ.Dims, p.f.instrs[target].typ.Dims
	for i, j := 0, 0; i < len(fromDims) || j < len(toDims); {
		firstFrom, firstTo := i, j
		switch {
		case i < len(fromDims) && fromDims[i] == 1:
			i++
		case j < len(toDims) && toDims[j] == 1:
			j++
		default:
			for have, want := 1, 1; i < len(fromDims) || j < len(toDims); {
				if i < len(fromDims) && (have <= want || j == len(toDims)) {
					have, i = have*fromDims[i], i+1
				} else {
					want, j = want*toDims[j], j+1
				}
				if have == want && p.variesAny(source, Range(firstFrom, i)) == p.variesAny(target, Range(firstTo, j)) {
					break
				}
			}
		}
		groups = append(groups, [2][]int{Range(firstFrom, i), Range(firstTo, j)})
		p.conserved = append(p.conserved, [2][]int{
			Range(p.starts[source]+firstFrom, p.starts[source]+i), Range(p.starts[target]+firstTo, p.starts[target]+j),
		})
	}
	return groups
}

// compaction returns, for each element of the target's group, its place in the source's padded group.
func (p *padder) compaction(source int, from []int, target int, to []int) Value {
	dims := Pick(p.paddedDims(target), to)
	position := p.b.Zeros(Int32, dims...)
	for i, d := range to {
		position = position.Mul(p.size(target, d)).Add(position.Iota(i))
	}
	place, stride := position.Full(0), 1
	for _, d := range slices.Backward(from) {
		size := p.size(source, d)
		place = place.Add(position.Rem(size).Mul(stride))
		position, stride = position.Div(size), stride*p.paddedDims(source)[d]
	}
	return place
}
