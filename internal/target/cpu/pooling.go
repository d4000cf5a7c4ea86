package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target/strided"
)

// A larger window would make too much code.
const maxUnrolledTaps = 27

// maxPositions compares the taps of all windows at once, one tap after another. XLA makes vector code
// of that, and scalar code with branches of a reduction over windows.
func maxPositions(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	x, w, dims := operands[0], in.Attributes().Window(), in.Results()[0].Dims
	if in.Attributes().Has(hlo.PaddedAttribute) || hlo.Product(w.Sizes) > maxUnrolledTaps {
		return nil
	}
	b, lead := x.Builder(), x.Rank()-len(w.Sizes)
	withLead := func(value int, list []int) []int { return append(hlo.Repeat(value, lead), list...) }
	distances := strided.RowMajor(x.Dims()[lead:])
	// A position is that of its window's corner, plus an offset. If no tap is greater than the padding, the
	// first that lies within the input wins.
	corner, offset := b.Zeros(hlo.Int32, dims[lead:]...), b.Zeros(hlo.Int32, dims[lead:]...)
	for d, distance := range distances {
		start := corner.Iota(d).Mul(w.Strides[d]).Sub(w.Low[d])
		skipped := start.Neg().Max(0).Add(w.Dilations[d] - 1).Div(w.Dilations[d])
		corner, offset = corner.Add(start.Mul(distance)), offset.Add(skipped.Mul(w.Dilations[d]*distance))
	}
	best := b.Lowest(x.DType())
	padded := barrier(x.Pad(best, withLead(0, w.Low), withLead(0, w.High), hlo.Repeat(0, x.Rank())))
	for tap := range hlo.Product(w.Sizes) {
		starts, moved := make([]int, len(w.Sizes)), 0
		for d, size := range slices.Backward(w.Sizes) {
			starts[d], tap = tap%size*w.Dilations[d], tap/size
			moved += starts[d] * distances[d]
		}
		value := padded.Slice(withLead(0, starts), dims, withLead(1, w.Strides))
		wins := value.Gt(best).Or(value.IsNaN())
		best, offset = wins.Select(value, best), wins.Select(moved, offset)
	}
	return []hlo.Value{offset.Add(corner)}
}

// maxGradient visits each output once. The body visits each input once for every tap, to avoid a scatter.
func maxGradient(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if in.Attributes().Has(hlo.PaddedAttribute) {
		return nil
	}
	grad, dims := operands[0], in.Results()[0].Dims
	lead := len(dims) - len(in.Attributes().Window().Sizes)
	planes := hlo.Product(dims[:lead])
	positions := operands[1].Reshape(planes, hlo.Product(grad.Dims()[lead:]))
	zeros := grad.Builder().Zeros(grad.DType(), planes, hlo.Product(dims[lead:]))
	return []hlo.Value{zeros.Scatter([]int{0, 1}, []hlo.Value{positions.Iota(0), positions}, grad.Reshape(positions.Dims()...), hlo.Value.Add).Reshape(dims...)}
}
