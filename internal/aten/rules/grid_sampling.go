package rules

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// The values of GridSamplerInterpolation, and of GridSamplerPadding.
const (
	sampleLinear = iota
	sampleNearest
	sampleCubic
)

const (
	outsideZeros = iota
	outsideBorder
	outsideReflection
)

func init() {
	for _, rank := range []int{2, 3} {
		name := fmt.Sprintf("grid_sampler_%dd", rank)
		aten.Register(name, func(c *aten.Call) hlo.Value {
			s := gridSamplingOf(c, rank)
			return s.corners().Mul(s.weights(-1)).Sum(s.tapDims()...).MoveDim(2, 1).Reshape(s.outputDims()...)
		})
		aten.RegisterN(name+"_backward", func(c *aten.Call) []hlo.Value {
			s, grad := gridSamplingOf(c, rank), c.RealOpMath("grad_output")
			c.Require(slices.Equal(grad.Dims(), s.outputDims()), "the gradient does not match the output")
			grad = grad.Reshape(grad.Dim(0), grad.Dim(1), s.dims[1]).MoveDim(1, 2).Unsqueeze(s.tapDims()...)
			var toInput hlo.Value
			if c.Ints("output_mask")[0] != 0 {
				toInput = s.input.Full(0).Scatter(hlo.Others(rank+2, 1), s.indices, grad.Mul(s.weights(-1)), hlo.Value.Add)
			}
			toGrid, pulls := make([]hlo.Value, rank), s.corners().Mul(grad)
			for d := range rank {
				toGrid[rank-1-d] = pulls.Mul(s.weights(d)).Sum(hlo.Range(2, rank+3)...)
			}
			return []hlo.Value{c.Narrowed(toInput), c.Narrowed(hlo.Stack(2, toGrid...).Reshape(s.grid.Dims()...))}
		})
	}
}

// gridSampling reads all channels at once, at the corners around each point of a grid.
type gridSampling struct {
	input, grid hlo.Value
	// dims is [batch, points], then the number of taps along each spatial dimension.
	dims []int
	// indices address the batch and the spatial dimensions. They are -1 outside the input.
	indices []hlo.Value
	axes    []gridAxis
}

// gridAxis holds, as [batch, points, taps], the inputs along one dimension, their weights, and the
// derivatives of those by the grid.
type gridAxis struct{ index, weight, slope hlo.Value }

func gridSamplingOf(c *aten.Call, rank int) gridSampling {
	x, grid := c.RealOpMath("input"), c.RealOpMath("grid")
	c.Require(x.Rank() == rank+2 && grid.Rank() == rank+2 && grid.Dim(0) == x.Dim(0) && grid.Dim(rank+1) == rank &&
		!slices.Contains(x.Dims()[2:], 0), "%v cannot be sampled at %v", x.Type(), grid.Type())
	s := gridSampling{input: x, grid: grid, dims: []int{x.Dim(0), hlo.Product(grid.Dims()[1 : rank+1])}}
	points := grid.Reshape(s.dims[0], s.dims[1], rank)
	for d := range rank {
		axis := gridAxisOf(c, points.Narrow(2, rank-1-d, 1), x.Size(d+2).Convert(x.DType()))
		s.axes, s.dims = append(s.axes, axis), append(s.dims, axis.index.Dim(2))
	}
	s.indices = []hlo.Value{c.Iota(hlo.Int32, s.dims, 0)}
	for d, axis := range s.axes {
		s.indices = append(s.indices, axis.index.BroadcastIn(s.dims, 0, 1, d+2))
	}
	return s
}

func gridAxisOf(c *aten.Call, coordinate, size hlo.Value) (a gridAxis) {
	scale := size.Mul(0.5)
	at := coordinate.Add(1).Mul(scale).Sub(0.5)
	if c.Bool("align_corners") {
		scale = size.Sub(1).Mul(0.5)
		at = coordinate.Add(1).Mul(scale)
	}
	mode := c.Int("interpolation_mode")
	if mode != sampleCubic {
		var slope hlo.Value
		at, slope = broughtInside(c, at, size)
		scale = scale.Mul(slope)
	}
	offsets := func(from, count int) hlo.Value {
		return c.Iota(hlo.Int32, []int{count}, 0).Add(from).Convert(at.DType())
	}
	switch fraction := at.Sub(at.Floor()); mode {
	case sampleNearest:
		a = gridAxis{at.Round(), at.Full(1), at.Full(0)}
	case sampleLinear:
		a = gridAxis{at.Floor().Add(offsets(0, 2)), hlo.Concat(2, fraction.Neg().Add(1), fraction), hlo.Concat(2, scale.Neg(), scale)}
	default:
		c.Require(mode == sampleCubic, "interpolation_mode cannot be %d", mode)
		const k = cubicSharpness
		offset := offsets(-1, 4)
		x, near := offset.Sub(fraction).Abs(), offset.Eq(0).Or(offset.Eq(1))
		a.index, _ = broughtInside(c, at.Floor().Add(offset), size)
		a.weight = near.Select(x.Mul(k+2).Sub(k+3).Mul(x.Square()).Add(1), x.Sub(5).Mul(x).Add(8).Mul(x).Sub(4).Mul(k))
		a.slope = near.Select(x.Mul(3*(k+2)).Sub(2*(k+3)).Mul(x), x.Mul(3).Sub(10).Mul(x).Add(8).Mul(k)).
			Mul(offset.Gt(0).Select(scale.Neg(), scale))
	}
	inside := a.index.Ge(0).And(a.index.Lt(size))
	a.index = inside.Select(a.index, -1).Convert(hlo.Int32)
	if samplesVolume(c) {
		a.weight = inside.Select(a.weight, 0)
	}
	return a
}

// samplesVolume tells the CPU's 3-D kernel from its 2-D one. They differ at coordinates that are not finite.
func samplesVolume(c *aten.Call) bool { return len(c.View("input").Sizes) == 5 }

// broughtInside applies the padding mode to coordinates in pixels, and returns its derivative too.
func broughtInside(c *aten.Call, at, size hlo.Value) (inside, slope hlo.Value) {
	mode, last := c.Int("padding_mode"), size.Sub(1)
	slope = at.Full(1)
	if mode == outsideZeros {
		return at, slope
	}
	if mode == outsideReflection {
		mirror, span := at.Const(-0.5), size
		if c.Bool("align_corners") {
			mirror, span = at.Const(0), last
		}
		phase := at.Sub(mirror).Abs().Rem(span.Mul(2))
		slope = phase.Gt(span).Ne(at.Lt(mirror)).Select(-1, slope)
		at = phase.Min(span.Mul(2).Sub(phase)).Add(mirror)
	}
	// NaN, which a span of zero gives too, goes to the first pixel or the last voxel.
	if samplesVolume(c) {
		at = at.IsNaN().Select(last, at)
	}
	return at.Gt(0).Select(at.Min(last), 0), at.Gt(0).And(at.Lt(last)).Select(slope, 0)
}

func (s gridSampling) tapDims() []int { return hlo.Range(2, len(s.dims)) }

func (s gridSampling) outputDims() []int {
	return slices.Concat(s.input.Dims()[:2], s.grid.Dims()[1:len(s.axes)+1])
}

// corners returns the input under each tap, with channels last.
func (s gridSampling) corners() hlo.Value {
	lowest := s.indices[1]
	for _, index := range s.indices[2:] {
		lowest = lowest.Min(index)
	}
	return lowest.Ge(0).Unsqueeze(len(s.dims)).Select(s.input.Gather(hlo.Others(s.input.Rank(), 1), s.indices...), 0)
}

// weights returns the weight of each corner, or its derivative along one spatial dimension.
func (s gridSampling) weights(derived int) hlo.Value {
	product := s.input.Const(1)
	for d, axis := range s.axes {
		if d == derived {
			axis.weight = axis.slope
		}
		product = product.Mul(axis.weight.BroadcastIn(s.dims, 0, 1, d+2))
	}
	return product.Unsqueeze(len(s.dims))
}
