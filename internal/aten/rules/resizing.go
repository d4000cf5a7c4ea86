package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// resizing describes how one dimension is resized. Its methods give the taps of one output.
type resizing struct {
	inputs, outputs int
	// factor is the scale factor that the caller gave, or zero.
	factor       float64
	alignCorners bool
	// single says that PyTorch computes coordinates in float32, which decides where they land.
	single bool
	// weightBits, unless zero, is the precision to which PyTorch rounds weights.
	weightBits int
	// tabulated says that the CPU takes its general kernel, which differs from the vectorised one in corners.
	tabulated bool
	forward   bool
}

func resizingsOf(c *aten.Call, input hlo.Type, rank int) []resizing {
	outputs := c.Ints("output_size")
	c.Require(len(input.Dims) == rank+2 && len(outputs) == rank && slices.Min(input.Dims[1:]) > 0 && slices.Min(outputs) > 0,
		"%v cannot be resized to %v", input, outputs)
	axes := make([]resizing, rank)
	for d, name := range scaleNames[rank] {
		axes[d] = resizing{
			inputs: input.Dims[d+2], outputs: outputs[d], alignCorners: c.Bool("align_corners"),
			single: aten.OpMathType(input.DType) == hlo.Float32, forward: c.Has("self"),
		}
		if axes[d].forward {
			axes[d].tabulated = !hasVectorisedResize(c.View("self"), outputs)
			if input.DType != aten.OpMathType(input.DType) {
				axes[d].weightBits = input.DType.SignificandBits()
			}
		}
		if c.Has(name) {
			axes[d].factor = max(c.Float(name), 0)
		}
	}
	return axes
}

func hasVectorisedResize(input *tensor.View, outputs []int) bool {
	const smallImage = 128
	return len(outputs) > 1 && input.Sizes[1] > 3 && input.IsDenseIn(aten.ChannelsLast(len(input.Sizes))) ||
		len(outputs) == 2 && outputs[0]+outputs[1] <= smallImage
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

// narrowed rounds a weight as PyTorch stores it.
func (r resizing) narrowed(x float64) float64 {
	if r.weightBits == 0 {
		return x
	}
	fraction, exponent := math.Frexp(x)
	return math.Ldexp(math.RoundToEven(math.Ldexp(fraction, r.weightBits)), exponent-r.weightBits)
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
	if !r.tabulated && (r.outputs == r.inputs || r.outputs == 2*r.inputs) {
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
	if r.tabulated {
		fraction = r.narrowed(fraction)
		return []tap{{index, r.narrowed(1 - fraction)}, r.clamped(index+1, fraction)}
	}
	return []tap{{index, 1 - fraction}, r.clamped(index+1, fraction)}
}

func (r resizing) cubic(i int) (taps []tap) {
	index, fraction := r.split(r.source(i))
	for offset := -1; offset <= 2; offset++ {
		taps = append(taps, r.clamped(index+offset, r.narrowed(cubicFilter(math.Abs(float64(offset)-fraction), cubicSharpness))))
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
		if r.forward && r.outputs == r.inputs {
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
