package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// xlaMatMul puts a matmul into the form that XLA's CPU compiler runs best. It sees the whole program, and
// so the transposes and broadcasts that other kernels put before it.
func xlaMatMul(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	x, y, c := operands[0], operands[1], in.Contraction()
	x.Builder().Precision = in.Precision()
	rewrite := plainMatMul
	if len(c.LeftBatch) > 0 {
		rewrite = groupedMatMul
	}
	if result := rewrite(x, y, c); result.Exists() {
		return []hlo.Value{result.Reshape(in.Results()[0].Dims...)}
	}
	return []hlo.Value{x.Dot(y, c)}
}

// XLA chooses a bfloat16 kernel for the left operand of a batched matmul as it lies. If it later folds a transpose into that
// operand, it finds that it has no such kernel, and only when the program runs. This is a pass, since portable bodies need it too.
var pinBFloat16Operands = target.Rewriting("pin bfloat16 operands", func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if in.Name() != "stablehlo.dot_general" || operands[0].DType() != hlo.BFloat16 || len(in.Contraction().LeftBatch) == 0 {
		return nil
	}
	operands[0].Builder().Precision = in.Precision()
	return []hlo.Value{in.Repeat(in.Results()[0].DType, barrier(operands[0]), operands[1])}
})

func barrier(x hlo.Value) hlo.Value { return hlo.Barrier(x)[0] }

// XLA fuses a small matrix times a vector with whatever makes the matrix, unless that has another user, and its two ways round
// differently. gradcheck wants the same bits from each backward pass. So in double precision, such a product is spelt out. Up to
// this many terms, that takes less time than a launch.
const mostSpeltOut = 1 << 14

// plainMatMul rewrites a matmul of two matrices, and returns the zero Value for any other. The barriers
// keep XLA from fusing the operands back in: it would multiply by a vector one element at a time, and
// read a transposed matrix several times slower than it can transpose it.
func plainMatMul(left, right hlo.Value, c hlo.Contraction) hlo.Value {
	if len(c.Left) != 1 || left.Rank() > 2 || right.Rank() > 2 {
		return hlo.Value{}
	}
	x, y := factorOf(left, c.Left[0]), factorOf(right, c.Right[0])
	multiply := func(left, right hlo.Value, along int) hlo.Value {
		return barrier(left).Dot(barrier(right), hlo.Contraction{Left: []int{along}, Right: []int{0}})
	}
	if x.free == 1 {
		x, y = y, x
	}
	if left.DType().Real() == hlo.Float64 && y.free == 1 && x.free*y.Type().Elements() <= mostSpeltOut {
		return x.summing(x.Rank() - 1).Mul(y.Flatten()).Sum(x.Rank() - 1)
	}
	if x.free == 1 {
		return hlo.Value{}
	}
	if y.free == 1 {
		return multiply(x.Value, y.Flatten(), x.summed)
	}
	if y.moves(1)+x.moves(0)+x.free*y.free < x.moves(1)+y.moves(0) {
		return barrier(multiply(y.summing(1), x.summing(0), 1)).Transpose(1, 0)
	}
	return multiply(x.summing(1), y.summing(0), 1)
}

// factor is an operand of a matmul as it lies in memory.
type factor struct {
	hlo.Value
	summed, free int
}

func factorOf(x hlo.Value, summed int) factor {
	if producer, sources := x.Producer(); producer.Name() == "stablehlo.transpose" {
		return factorOf(sources[0], 1-summed)
	}
	return factor{x, summed, x.Type().Elements() / x.Dim(summed)}
}

// summing returns the matrix with its summed dimension at the given place.
func (f factor) summing(at int) hlo.Value { return f.MoveDim(f.summed, at) }

// moves returns how many elements summing has to move.
func (f factor) moves(at int) int {
	if f.summed == at {
		return 0
	}
	return f.Type().Elements()
}

// groupedMatMul rewrites a batched matmul in which each matrix of y is repeated along the last batch
// dimension, as shared keys are for each query head. The repeats are then never made. It returns the
// zero Value for any other.
func groupedMatMul(x, y hlo.Value, c hlo.Contraction) hlo.Value {
	producer, sources := y.Producer()
	for producer.Name() == "stablehlo.reshape" {
		producer, sources = sources[0].Producer()
	}
	batch := len(c.LeftBatch)
	spread, leading := producer.Results()[0].Dims, hlo.Range(0, batch)
	if producer.Name() != "stablehlo.broadcast_in_dim" || len(spread) != y.Rank()+1 ||
		!slices.Equal(c.LeftBatch, leading) || !slices.Equal(c.RightBatch, leading) {
		return hlo.Value{}
	}
	if !slices.Equal(sources[0].Dims(), hlo.With(spread, batch, 1)) ||
		!slices.Equal(spread[:batch-1], y.Dims()[:batch-1]) || !slices.Equal(spread[batch+1:], y.Dims()[batch:]) {
		return hlo.Value{}
	}
	// The repeats become the first free dimension of x.
	for i := range c.Left {
		c.Left[i]++
	}
	return x.Reshape(slices.Concat(spread[:batch+1], x.Dims()[batch:])...).Dot(sources[0].Squeeze(batch), c)
}
