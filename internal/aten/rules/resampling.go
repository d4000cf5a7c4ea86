package rules

import (
	"encoding/binary"
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
)

// tap is one input's share in an output.
type tap struct {
	index  int
	weight float64
}

// resampling is a sparse linear map along one dimension: the taps of each output. It and its
// transpose both read whole slabs, so neither scatters. Unlike a dense matmul, it keeps a NaN local.
type resampling [][]tap

func tabulate(outputs int, taps func(output int) []tap) resampling {
	r := make(resampling, outputs)
	for i := range r {
		r[i] = taps(i)
	}
	return r
}

func (r resampling) transposed(inputs int) resampling {
	columns := make(resampling, inputs)
	for output, taps := range r {
		for _, t := range taps {
			columns[t.index] = append(columns[t.index], tap{output, t.weight})
		}
	}
	return columns
}

func (r resampling) width() int {
	width := 1
	for _, taps := range r {
		width = max(width, len(taps))
	}
	return width
}

// all reports whether every output has width taps, and each passes the test.
func (r resampling) all(test func(output, slot int, t tap) bool) bool {
	width := r.width()
	for output, taps := range r {
		if len(taps) != width {
			return false
		}
		for slot, t := range taps {
			if !test(output, slot, t) {
				return false
			}
		}
	}
	return true
}

// table returns a constant [outputs, width] of Int32, Float32 or Float64. Spare slots hold zero.
func (r resampling) table(b *hlo.Builder, dtype hlo.DType, entry func(tap) float64) hlo.Value {
	t := hlo.Type{DType: dtype, Dims: []int{len(r), r.width()}}
	data := make([]byte, t.Bytes())
	for output, taps := range r {
		for slot, tap := range taps {
			switch place := data[(output*t.Dims[1]+slot)*dtype.Size():]; dtype {
			case hlo.Float64:
				binary.LittleEndian.PutUint64(place, math.Float64bits(entry(tap)))
			case hlo.Float32:
				binary.LittleEndian.PutUint32(place, math.Float32bits(float32(entry(tap))))
			default:
				binary.LittleEndian.PutUint32(place, uint32(int32(entry(tap))))
			}
		}
	}
	return b.Literal(t, data)
}

// read replaces dim of x by two dimensions: outputs, then their taps. Spare slots hold fill.
func (r resampling) read(x hlo.Value, dim int, fill hlo.Operand) hlo.Value {
	b, inputs, width := x.Builder(), x.Dim(dim), r.width()
	split := func(outer, inner int) []int { return slices.Insert(hlo.With(x.Dims(), dim, inner), dim, outer) }
	repeats := len(r) / max(inputs, 1)
	switch {
	case len(r)*width == inputs && r.all(func(output, slot int, t tap) bool { return t.index == output*width+slot }):
		return x.Reshape(split(len(r), width)...)
	case len(r) == repeats*inputs && width == 1 && r.all(func(output, _ int, t tap) bool { return t.index == output/repeats }):
		return x.Unsqueeze(dim + 1).BroadcastTo(split(inputs, repeats)).Reshape(split(len(r), 1)...)
	}
	read := x.Gather([]int{dim}, r.table(b, hlo.Int32, func(t tap) float64 { return float64(t.index) })).MoveDim(1, dim+1).MoveDim(0, dim)
	if r.all(func(int, int, tap) bool { return true }) {
		return read
	}
	used := r.table(b, hlo.Int32, func(tap) float64 { return 1 }).Eq(1)
	return used.BroadcastIn(read.Dims(), dim, dim+1).Select(read, fill)
}

func (r resampling) apply(x hlo.Value, dim int) hlo.Value {
	terms := r.read(x, dim, 0)
	if !r.all(func(_, _ int, t tap) bool { return t.weight == 1 }) {
		weights := r.table(x.Builder(), x.DType(), func(t tap) float64 { return t.weight })
		terms = terms.Mul(weights.BroadcastIn(terms.Dims(), dim, dim+1))
	}
	if r.width() == 1 {
		return terms.Squeeze(dim + 1)
	}
	return terms.Sum(dim + 1)
}

// resampled applies one map to each of the last dimensions of x, the innermost first.
func resampled(x hlo.Value, maps []resampling) hlo.Value {
	for d, r := range slices.Backward(maps) {
		x = r.apply(x, x.Rank()-len(maps)+d)
	}
	return x
}

// resampledGradient carries a gradient back to an input of the given dimensions.
func resampledGradient(grad hlo.Value, maps []resampling, dims []int) hlo.Value {
	for d, r := range maps {
		dim := len(dims) - len(maps) + d
		grad = r.transposed(dims[dim]).apply(grad, dim)
	}
	return grad
}
