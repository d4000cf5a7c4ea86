package aten

import (
	"fmt"
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
)

// scaleNames holds the arguments that give the scale factors, by the number of resized dimensions.
var scaleNames = [][]string{1: {"scales"}, 2: {"scales_h", "scales_w"}, 3: {"scales_d", "scales_h", "scales_w"}}

func init() {
	for rank, linear := range map[int]string{1: "linear", 2: "bilinear", 3: "trilinear"} {
		upsampling(fmt.Sprintf("upsample_nearest%dd", rank), rank, resizing.nearest)
		upsampling(fmt.Sprintf("_upsample_nearest_exact%dd", rank), rank, resizing.nearestExact)
		upsampling(fmt.Sprintf("upsample_%s%dd", linear, rank), rank, resizing.linear)
	}
	upsampling("upsample_bicubic2d", 2, resizing.cubic)
	upsampling("_upsample_bilinear2d_aa", 2, antialiased(1, func(x float64) float64 { return 1 - x }))
	upsampling("_upsample_bicubic2d_aa", 2, antialiased(2, func(x float64) float64 { return cubicFilter(x, -0.5) }))
	upsampling("_upsample_lanczos2d_aa", 2, antialiased(3, func(x float64) float64 { return sincFilter(x) * sincFilter(x/3) }))

	rule("_upsample_inter_area2d", func(c *Call) hlo.Value {
		axes, method := resizingsOf(c, c.View("self").Type(), 2), resizing.area
		for _, r := range axes {
			c.Require(r.factor == 0 || int(float64(r.inputs)*r.factor) == r.outputs, "the output size does not follow from the scale")
			if r.exactStep() < 1 {
				method = resizing.enlargedArea
			}
		}
		return upsampled(c, mapsOf(axes, method))
	}).Fixed(scaleNames[2]...)
}

func upsampling(name string, rank int, method func(resizing, int) []tap) {
	rule(name, func(c *Call) hlo.Value {
		return upsampled(c, mapsOf(resizingsOf(c, c.View("self").Type(), rank), method))
	}).Fixed(scaleNames[rank]...)
	rule(name+"_backward", func(c *Call) hlo.Value {
		c.FormatLike(0, "grad_output")
		grad, dims := c.RealOpMath("grad_output"), c.Ints("input_size")
		maps := mapsOf(resizingsOf(c, hlo.Type{DType: grad.DType(), Dims: dims}, rank), method)
		c.Require(slices.Equal(grad.Dims(), slices.Concat(dims[:2], c.Ints("output_size"))), "the gradient does not match the output")
		return resampledGradient(grad, maps, dims)
	}).Fixed(scaleNames[rank]...)
}

func upsampled(c *Call, maps []resampling) hlo.Value {
	c.FormatLike(0, "self")
	x := c.Tensor("self")
	if x.DType() != hlo.Uint8 {
		return resampled(c.RealOpMath("self"), maps)
	}
	c.Require(len(maps) == 2 || !c.Has("align_corners"), "only images may be bytes")
	for d, r := range slices.Backward(maps) {
		x = resampledBytes(x, r, d+2)
	}
	return x
}

// resampledBytes works in fixed point, with as many fraction bits as keep each weight in an int16.
func resampledBytes(x hlo.Value, r resampling, dim int) hlo.Value {
	largest, bits := 0.0, 0
	for i, taps := range r {
		// Taps that were clamped to one border pixel are rounded together.
		r[i] = nil
		for _, t := range taps {
			if last := len(r[i]) - 1; last >= 0 && r[i][last].index == t.index {
				r[i][last].weight += t.weight
			} else {
				r[i] = append(r[i], t)
			}
		}
		for _, t := range r[i] {
			largest = max(largest, t.weight)
		}
	}
	for bits < 22 && math.Round(math.Ldexp(largest, bits+1)) <= math.MaxInt16 {
		bits++
	}
	for _, taps := range r {
		for i := range taps {
			taps[i].weight = math.Round(math.Ldexp(taps[i].weight, bits))
		}
	}
	return r.apply(x.Convert(hlo.Int32), dim).Add(1 << (bits - 1)).ShiftRight(bits).Max(0).Min(math.MaxUint8).Convert(hlo.Uint8)
}

// resizing describes how one dimension is resized. Its methods give the taps of one output.
type resizing struct {
	inputs, outputs int
	// factor is the scale factor that the caller gave, or zero.
	factor       float64
	alignCorners bool
	// single says that PyTorch computes coordinates in float32, which decides where they land.
	single bool
}

func resizingsOf(c *Call, input hlo.Type, rank int) []resizing {
	outputs := c.Ints("output_size")
	c.Require(len(input.Dims) == rank+2 && len(outputs) == rank && slices.Min(input.Dims[1:]) > 0 && slices.Min(outputs) > 0,
		"%v cannot be resized to %v", input, outputs)
	axes := make([]resizing, rank)
	for d, name := range scaleNames[rank] {
		axes[d] = resizing{input.Dims[d+2], outputs[d], 0, c.Bool("align_corners"), opMath(input.DType) == hlo.Float32}
		if c.Has(name) {
			axes[d].factor = max(c.Float(name), 0)
		}
	}
	return axes
}

func mapsOf(axes []resizing, method func(resizing, int) []tap) (maps []resampling) {
	for _, r := range axes {
		maps = append(maps, tabulate(r.outputs, func(i int) []tap { return method(r, i) }))
	}
	return maps
}

func (r resizing) rounded(x float64) float64 {
	if r.single {
		return float64(float32(x))
	}
	return x
}

// exactStep returns the distance in the input between neighbouring outputs.
func (r resizing) exactStep() float64 {
	switch {
	case r.alignCorners && r.outputs == 1:
		return 0
	case r.alignCorners:
		return float64(r.inputs-1) / float64(r.outputs-1)
	case r.factor > 0:
		return 1 / r.factor
	}
	return float64(r.inputs) / float64(r.outputs)
}

func (r resizing) step() float64 { return r.rounded(r.exactStep()) }

// source returns the coordinate of an output in the input.
func (r resizing) source(i int) float64 {
	if r.alignCorners {
		return r.rounded(r.step() * float64(i))
	}
	return r.rounded(r.step()*(float64(i)+0.5) - 0.5)
}

func (r resizing) clamped(index int, weight float64) tap {
	return tap{min(max(index, 0), r.inputs-1), weight}
}

// split returns the input at or before a coordinate, and the way from there to the next.
func (r resizing) split(at float64) (index int, fraction float64) {
	index = min(int(math.Floor(at)), r.inputs-1)
	return index, min(at-float64(index), 1)
}

func (r resizing) nearest(i int) []tap {
	if r.outputs == r.inputs || r.outputs == 2*r.inputs {
		return []tap{{i * r.inputs / r.outputs, 1}}
	}
	r.single = true
	return []tap{r.clamped(int(r.rounded(r.step()*float64(i))), 1)}
}

func (r resizing) nearestExact(i int) []tap {
	r.single = true
	return []tap{r.clamped(int(r.rounded(r.step()*(float64(i)+0.5))), 1)}
}

func (r resizing) linear(i int) []tap {
	if r.outputs == r.inputs {
		return []tap{{i, 1}}
	}
	index, fraction := r.split(max(r.source(i), 0))
	return []tap{{index, 1 - fraction}, r.clamped(index+1, fraction)}
}

func (r resizing) cubic(i int) (taps []tap) {
	index, fraction := r.split(r.source(i))
	for offset := -1; offset <= 2; offset++ {
		taps = append(taps, r.clamped(index+offset, cubicFilter(math.Abs(float64(offset)-fraction), cubicSharpness)))
	}
	return taps
}

const cubicSharpness = -0.75

// cubicFilter is Keys' kernel, for a distance from zero to two.
func cubicFilter(x, a float64) float64 {
	if x <= 1 {
		return ((a+2)*x-(a+3))*x*x + 1
	}
	return (((x-5)*x+8)*x - 4) * a
}

func sincFilter(x float64) float64 {
	if x == 0 {
		return 1
	}
	return math.Sin(math.Pi*x) / (math.Pi * x)
}

// antialiased stretches a filter of the given radius over all the inputs that an output stands for.
func antialiased(radius float64, filter func(distance float64) float64) func(resizing, int) []tap {
	return func(r resizing, i int) (taps []tap) {
		if r.outputs == r.inputs {
			return []tap{{i, 1}}
		}
		stretch, centre, total := max(r.step(), 1), r.rounded(r.step()*(float64(i)+0.5)), 0.0
		for j := max(int(centre-radius*stretch+0.5), 0); j < min(int(centre+radius*stretch+0.5), r.inputs); j++ {
			weight := 0.0
			if distance := math.Abs(float64(j)+0.5-centre) / stretch; distance < radius {
				weight = filter(distance)
			}
			taps, total = append(taps, tap{j, weight}), total+weight
		}
		for j := 0; j < len(taps) && total != 0; j++ {
			taps[j].weight /= total
		}
		return taps
	}
}

// area weighs inputs by how much of the output they cover. As in OpenCV, slivers are left out.
func (r resizing) area(i int) (taps []tap) {
	const sliver = 1e-3
	from := float64(i) * r.exactStep()
	to := min(from+r.exactStep(), float64(r.inputs))
	for j := int(from); float64(j) < to; j++ {
		if covered := min(float64(j+1), to) - max(float64(j), from); covered > sliver {
			taps = append(taps, tap{j, covered / (to - from)})
		}
	}
	return taps
}

// enlargedArea is what OpenCV does in place of area when either dimension grows.
func (r resizing) enlargedArea(i int) []tap {
	factor := r.factor
	if factor == 0 {
		factor = float64(r.outputs) / float64(r.inputs)
	}
	index := int(float64(i) * (1 / factor))
	_, fraction := math.Modf(max(float64(i+1)-float64(float64(index+1)*factor), 0))
	return []tap{r.clamped(index, 1-fraction), r.clamped(index+1, fraction)}
}
