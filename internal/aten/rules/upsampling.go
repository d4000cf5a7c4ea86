package rules

import (
	"fmt"
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// scaleNames holds the arguments that give the scale factors, by the number of resized dimensions.
var scaleNames = [][]string{1: {"scales"}, 2: {"scales_h", "scales_w"}, 3: {"scales_d", "scales_h", "scales_w"}}

func init() {
	for rank, linear := range map[int]string{1: "linear", 2: "bilinear", 3: "trilinear"} {
		upsampling(fmt.Sprintf("upsample_nearest%dd", rank), rank, resizing.nearest, nearestAt(0))
		upsampling(fmt.Sprintf("_upsample_nearest_exact%dd", rank), rank, resizing.nearestExact, nearestAt(0.5))
		upsampling(fmt.Sprintf("upsample_%s%dd", linear, rank), rank, resizing.linear, linearly)
	}
	upsampling("upsample_bicubic2d", 2, resizing.cubic, cubically)
	upsampling("_upsample_bilinear2d_aa", 2, antialiased(1, func(x float64) float64 { return 1 - x }), triangle.resizer)
	upsampling("_upsample_bicubic2d_aa", 2, antialiased(2, func(x float64) float64 { return cubicFilter(x, -0.5) }), keysFilter(-0.5).resizer)
	upsampling("_upsample_lanczos2d_aa", 2, antialiased(3, func(x float64) float64 { return sincFilter(x) * sincFilter(x/3) }))

	aten.Register("_upsample_inter_area2d", func(c *aten.Call) hlo.Value {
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

// upsampling registers an op and its gradient. A resizer, if there is one, does what the method does with no table.
func upsampling(name string, rank int, method func(resizing, int) []tap, resizers ...resizer) {
	aten.Register(name, func(c *aten.Call) hlo.Value {
		axes := resizingsOf(c, c.View("self").Type(), rank)
		for _, resize := range resizers {
			if x := resize(c, axes); x.Exists() {
				return x
			}
		}
		return upsampled(c, mapsOf(axes, method))
	}).Fixed(scaleNames[rank]...)
	aten.Register(name+"_backward", func(c *aten.Call) hlo.Value {
		c.FormatLike(0, "grad_output")
		grad, dims := c.RealOpMath("grad_output"), c.Ints("input_size")
		maps := mapsOf(resizingsOf(c, hlo.Type{DType: grad.DType(), Dims: dims}, rank), method)
		c.Require(slices.Equal(grad.Dims(), slices.Concat(dims[:2], c.Ints("output_size"))), "the gradient does not match the output")
		return resampledGradient(grad, maps, dims)
	}).Fixed(scaleNames[rank]...)
}

func upsampled(c *aten.Call, maps []resampling) hlo.Value {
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
