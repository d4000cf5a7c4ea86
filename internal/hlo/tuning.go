package hlo

import "slices"

// ForCPU returns the same function in the forms that XLA's CPU compiler runs best. It applies to
// whole programs, where a product can see the transposes that other kernels put before it.
func (f *Func) ForCPU() *Func {
	return f.rewritten(func(in instr, operands []Value) Value {
		switch {
		case in.prim != dotOp:
			return Value{}
		case len(in.ints[0]) > 0:
			return groupedProduct(in, operands[0], operands[1])
		}
		return plainProduct(in, operands)
	})
}

func (x Value) barrier() Value { return Barrier(x)[0] }

// plainProduct rewrites a product of two matrices, and returns the zero Value for any other. The
// barriers keep XLA from fusing the operands back in: it would sum a vector's product one element at
// a time, and read a transposed matrix several times slower than it can transpose it.
func plainProduct(dot instr, operands []Value) Value {
	if len(dot.ints[2]) != 1 || operands[0].Rank() > 2 || operands[1].Rank() > 2 {
		return Value{}
	}
	x, y := factorOf(operands[0], dot.ints[2][0]), factorOf(operands[1], dot.ints[3][0])
	multiply := func(left, right Value, along int, dims ...int) Value {
		product := instr{prim: dotOp, typ: Type{dot.typ.DType, dims}, ints: [][]int{nil, nil, {along}, {0}}, text: dot.text}
		return left.b.emit(product, left.barrier(), right.barrier())
	}
	if x.free == 1 && y.free == 1 {
		return Value{}
	}
	if x.free == 1 {
		x, y = y, x
	}
	if y.free == 1 {
		return multiply(x.Value, y.Flatten(), x.summed, x.free).Reshape(dot.typ.Dims...)
	}
	if y.moves(1)+x.moves(0)+x.free*y.free < x.moves(1)+y.moves(0) {
		return multiply(y.summing(1), x.summing(0), 1, y.free, x.free).barrier().Transpose(1, 0)
	}
	return multiply(x.summing(1), y.summing(0), 1, x.free, y.free)
}

// factor is an operand of a product as it lies in memory.
type factor struct {
	Value
	summed, free int
}

func factorOf(x Value, summed int) factor {
	if in := x.b.f.instrs[x.id]; in.prim == transposeOp {
		return factorOf(Value{x.b, in.operands[0]}, 1-summed)
	}
	return factor{x, summed, x.Type().Elements() / x.Dim(summed)}
}

// summing returns the matrix with its summed dimension at the given place.
func (f factor) summing(at int) Value { return f.MoveDim(f.summed, at) }

// moves returns how many elements summing has to move.
func (f factor) moves(at int) int {
	if f.summed == at {
		return 0
	}
	return f.Type().Elements()
}

// groupedProduct rewrites a batched product in which each matrix of y is repeated along the last
// batch dimension, as shared keys are for each query head. The repeats are then never made. It
// returns the zero Value for any other.
func groupedProduct(dot instr, x, y Value) Value {
	b, batch := x.b, len(dot.ints[0])
	in := b.f.instrs[y.id]
	for in.prim == reshapeOp {
		in = b.f.instrs[in.operands[0]]
	}
	spread, leading := in.typ.Dims, Range(0, batch)
	if in.prim != broadcastOp || len(spread) != y.Rank()+1 || !slices.Equal(dot.ints[0], leading) || !slices.Equal(dot.ints[1], leading) {
		return Value{}
	}
	source := Value{b, in.operands[0]}
	if !slices.Equal(source.Dims(), With(spread, batch, 1)) ||
		!slices.Equal(spread[:batch-1], y.Dims()[:batch-1]) || !slices.Equal(spread[batch+1:], y.Dims()[batch:]) {
		return Value{}
	}
	// The repeats become the first free dimension of x.
	grouped := func(dims []int) []int { return slices.Concat(spread[:batch+1], dims[batch:]) }
	result, summed := dot.typ.Dims, slices.Clone(dot.ints[2])
	for i := range summed {
		summed[i]++
	}
	dot.typ.Dims, dot.ints = grouped(result), [][]int{leading, leading, summed, dot.ints[3]}
	return b.emit(dot, x.Reshape(grouped(x.Dims())...), source.Squeeze(batch)).Reshape(result...)
}
