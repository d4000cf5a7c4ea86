package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// An augmentation resizes crops of every size. A table of taps is a constant, and so would need a program for each.
// Here the program works the taps out from the sizes, which may then be padded.

// filter weighs an input by its distance from an output's centre, below the radius.
type filter struct {
	radius float64
	weight func(distance hlo.Value) hlo.Value
}

var triangle = filter{1, func(x hlo.Value) hlo.Value { return x.Neg().Add(1) }}

// keysFilter is cubicFilter at a sharpness.
func keysFilter(a float64) filter {
	return filter{2, func(x hlo.Value) hlo.Value {
		return x.Le(1).Select(x.Mul(a+2).Sub(a+3).Mul(x).Mul(x).Add(1), x.Sub(5).Mul(x).Add(8).Mul(x).Sub(4).Mul(a))
	}}
}

// resizer does to one dimension what a method's table of taps would. It returns nothing if it does not serve the axes.
type resizer func(c *aten.Call, axes []resizing) hlo.Value

// eachAxis resizes the last dimension first, as PyTorch does. A scale factor is a constant, so a table serves it.
func eachAxis(c *aten.Call, x hlo.Value, axes []resizing, resize func(r resizing, x hlo.Value, dim int) hlo.Value) hlo.Value {
	if slices.ContainsFunc(axes, func(r resizing) bool { return r.factor > 0 }) {
		return hlo.Value{}
	}
	c.FormatLike(0, "self")
	for d, r := range slices.Backward(axes) {
		x = resize(r, x, d+2)
	}
	return x
}

// areMultiples reports whether each input becomes a whole number of outputs, for which a table needs no gather.
func areMultiples(axes []resizing) bool {
	return !slices.ContainsFunc(axes, func(r resizing) bool { return r.outputs%r.inputs != 0 })
}

func (f filter) resizer(c *aten.Call, axes []resizing) hlo.Value {
	if axes[0].alignCorners || c.View("self").DType == hlo.Uint8 {
		return hlo.Value{}
	}
	return eachAxis(c, c.RealOpMath("self"), axes, func(r resizing, x hlo.Value, dim int) hlo.Value { return f.resize(x, dim, r.outputs) })
}

// nearestAt takes the input that lies under a point of each output, which is that far from its start.
func nearestAt(offset float64) resizer {
	return func(c *aten.Call, axes []resizing) hlo.Value {
		if areMultiples(axes) {
			return hlo.Value{}
		}
		return eachAxis(c, c.Tensor("self"), axes, func(r resizing, x hlo.Value, dim int) hlo.Value {
			output := x.Builder().Iota(hlo.Int32, []int{r.outputs}, 0)
			index := output.Convert(hlo.Float32).Add(offset).Mul(r.stepIn(hlo.Float32, x.Size(dim), output.Size(0)))
			return x.Gather([]int{dim}, index.Convert(hlo.Int32).Min(x.Size(dim).Convert(hlo.Int32).Sub(1))).MoveDim(0, dim)
		})
	}
}

// interpolating weighs the count inputs around each output. The weights follow from the way between the two in the middle.
func interpolating(count int, weigh func(fraction, tap hlo.Value, narrowed func(hlo.Value) hlo.Value) hlo.Value) resizer {
	return func(c *aten.Call, axes []resizing) hlo.Value {
		stored := c.View("self").DType
		if areMultiples(axes) || stored == hlo.Uint8 {
			return hlo.Value{}
		}
		return eachAxis(c, c.RealOpMath("self"), axes, func(r resizing, x hlo.Value, dim int) hlo.Value {
			dtype, output := x.DType(), x.Builder().Iota(hlo.Int32, []int{r.outputs, count}, 0)
			step, last, tap := r.stepIn(dtype, x.Size(dim), output.Size(0)), x.Size(dim).Convert(dtype).Sub(1), output.Iota(1).Convert(dtype)
			// The CPU rounds a coordinate once, after a fused multiply-add.
			source := output.Convert(hlo.Float64).Mul(step.Convert(hlo.Float64))
			if !r.alignCorners {
				source = output.Convert(hlo.Float64).Add(0.5).Mul(step.Convert(hlo.Float64)).Sub(0.5)
			}
			source = source.Convert(dtype)
			isUsed := tap.Ge(0)
			if count == 2 {
				// A dimension that keeps its size is copied, so a neighbour that is infinite does not reach it.
				source, isUsed = source.Max(0), tap.Eq(0).Or(step.Ne(1))
			}
			before := source.Floor().Min(last)
			weights := weigh(source.Sub(before).Min(1).Convert(hlo.Float64), tap.Convert(hlo.Float64), func(w hlo.Value) hlo.Value {
				if count == 2 && !r.tabulated {
					return w
				}
				return w.Convert(stored).Convert(hlo.Float64)
			})
			return weighted(x, dim, before.Add(tap).Sub(count/2-1).Max(0).Min(last), weights.Convert(dtype), isUsed)
		})
	}
}

var (
	linearly = interpolating(2, func(fraction, tap hlo.Value, narrowed func(hlo.Value) hlo.Value) hlo.Value {
		return tap.Eq(0).Select(narrowed(narrowed(fraction).Neg().Add(1)), narrowed(fraction))
	})
	cubically = interpolating(4, func(fraction, tap hlo.Value, narrowed func(hlo.Value) hlo.Value) hlo.Value {
		return narrowed(keysFilter(cubicSharpness).weight(tap.Sub(1).Sub(fraction).Abs()))
	})
)

// stepIn is resizing.step, for sizes that may be padded. Not every device rounds a float32 quotient correctly.
func (r resizing) stepIn(dtype hlo.DType, inputs, outputs hlo.Value) hlo.Value {
	inputs, outputs = inputs.Convert(hlo.Float64), outputs.Convert(hlo.Float64)
	if r.alignCorners {
		return outputs.Gt(1).Select(inputs.Sub(1).Div(outputs.Sub(1)), 0).Convert(dtype)
	}
	return inputs.Div(outputs).Convert(dtype)
}

// resize is what the taps of antialiased do to one dimension.
func (f filter) resize(x hlo.Value, dim, outputs int) hlo.Value {
	if x.Dim(dim) == outputs {
		return x
	}
	b, dtype := x.Builder(), x.DType()
	taps := []int{outputs, 2*int(math.Ceil(f.radius*max(float64(x.Dim(dim))/float64(outputs), 1))) + 1}
	output, inputs := b.Iota(hlo.Int32, taps, 0).Convert(dtype), x.Size(dim).Convert(dtype)
	step := inputs.Div(output.Size(0).Convert(dtype))
	centre, stretch := output.Add(0.5).Mul(step), step.Max(1)
	reach := stretch.Mul(f.radius)
	index := centre.Sub(reach).Add(0.5).Floor().Max(0).Add(output.Iota(1).Convert(dtype))
	isUsed := index.Lt(centre.Add(reach).Add(0.5).Floor().Min(inputs))
	distance := index.Add(0.5).Sub(centre).Abs().Div(stretch)
	weights := isUsed.And(distance.Lt(f.radius)).Select(f.weight(distance), 0)
	return weighted(x, dim, index, weights.Div(weights.Sum(1).Unsqueeze(1)), isUsed)
}

// weighted sums the inputs that each output uses. The tables have a row for each output.
func weighted(x hlo.Value, dim int, index, weights, isUsed hlo.Value) hlo.Value {
	read := x.Gather([]int{dim}, index.Convert(hlo.Int32)).MoveDim(1, dim+1).MoveDim(0, dim)
	spread := func(table hlo.Value) hlo.Value { return table.BroadcastIn(read.Dims(), dim, dim+1) }
	return spread(isUsed).Select(read.Mul(spread(weights)), 0).Sum(dim + 1)
}
