package rules

import (
	"cmp"
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

func init() {
	aten.Register("_fft_c2c", func(c *aten.Call) hlo.Value {
		x, dims := signalOf(c, true)
		if len(dims) == 0 {
			c.StridesLike(0, "self")
			return x
		}
		strides := c.View("self").Strides
		layOutSpectrum(c, spectrumOrder(strides, outermostFirst(strides, dims)))
		if c.Bool("forward") {
			return normalisedSignal(c, fourier(x, dims...), x.Size(dims...))
		}
		return normalisedSignal(c, fourier(x.Conj(), dims...).Conj(), x.Size(dims...))
	})
	aten.Register("_fft_r2c", func(c *aten.Call) hlo.Value {
		x, dims := signalOf(c, false)
		others, last, strides := dims[:len(dims)-1], dims[len(dims)-1], c.View("self").Strides
		layOutSpectrum(c, spectrumOrder(strides, append(outermostFirst(strides, others), last)))
		spectrum := fourier(x, last)
		if !c.Bool("onesided") {
			spectrum = withNegativeFrequencies(spectrum, last, x.Dim(last))
		}
		return normalisedSignal(c, fourier(spectrum, others...), x.Size(dims...))
	})
	aten.Register("_fft_c2r", func(c *aten.Call) hlo.Value {
		x, dims := signalOf(c, true)
		others, last, strides := dims[:len(dims)-1], dims[len(dims)-1], c.View("self").Strides
		if len(others) > 0 {
			strides = tensor.DenseStrides(x.Dims(), spectrumOrder(strides, outermostFirst(strides, others)))
		}
		layOutSpectrum(c, spectrumOrder(strides, []int{last}))
		length := c.Int("last_dim_size")
		c.Require(length > 0, "the signal must not be empty")
		half := fourier(x.Narrow(last, 0, length/2+1).Conj(), others...)
		signal := fourier(withNegativeFrequencies(half, last, length), last).Real()
		return normalisedSignal(c, signal, signal.Size(dims...))
	})
}

func signalOf(c *aten.Call, isComplex bool) (x hlo.Value, dims []int) {
	x = c.OpMath("self")
	c.Require(x.DType() == c.NarrowDType && x.DType().IsComplex() == isComplex, "it cannot transform %v", c.NarrowDType)
	return x, c.Dims("dim", x.Rank())
}

// normalisedSignal divides by nothing, by the root of the count of points, or by that count.
func normalisedSignal(c *aten.Call, x, points hlo.Value) hlo.Value {
	scale := reciprocal(points.Convert(x.DType().Real()))
	switch c.Int("normalization") {
	case 0:
		return x
	case 1:
		scale = scale.Sqrt()
	}
	if x.DType().IsComplex() {
		return x.Real().Mul(scale).Complex(x.Imag().Mul(scale))
	}
	return x.Mul(scale)
}

// withNegativeFrequencies completes the spectrum of a real signal of the given length.
func withNegativeFrequencies(half hlo.Value, dim, length int) hlo.Value {
	return hlo.Concat(dim, half, half.Narrow(dim, 1, (length-1)/2).Reverse(dim).Conj())
}

func outermostFirst(strides, dims []int) []int {
	return slices.SortedStableFunc(slices.Values(dims), func(a, b int) int { return cmp.Compare(strides[b], strides[a]) })
}

// spectrumOrder is the memory order of PyTorch's MKL kernels: the batch by stride, then dims.
func spectrumOrder(strides, dims []int) []int {
	// Ties keep the order that std::partition leaves: it fills each gap from the far end.
	order, spare := hlo.Range(0, len(strides)), hlo.Others(len(strides), dims...)
	batch := order[:len(spare)]
	for i, d := range batch {
		if slices.Contains(dims, d) {
			batch[i], spare = spare[len(spare)-1], spare[:len(spare)-1]
		}
	}
	return append(outermostFirst(strides, batch), dims...)
}

// layOutSpectrum leaves an out= tensor row-major, since PyTorch copies into it.
func layOutSpectrum(c *aten.Call, order []int) {
	if !c.Has("out") {
		c.Order(0, order)
	}
}

// fourier transforms x along each of dims. Real input gives the frequencies that are not negative.
func fourier(x hlo.Value, dims ...int) hlo.Value {
	last := x.Rank() - 1
	for _, dim := range dims {
		x = x.MoveDim(dim, last)
		switch x.DType() {
		case hlo.Float64:
			x = fourierByMatMuls(x.Convert(hlo.Complex128)).Narrow(last, 0, x.Dim(last)/2+1)
		case hlo.Complex128:
			x = fourierByMatMuls(x)
		default:
			x = x.FFT()
		}
		x = x.MoveDim(last, dim)
	}
	return x
}

// A length up to directLength is not worth splitting. A prime above longestPrime needs too large a matrix.
const directLength, longestPrime = 64, 4096

// fourierByMatMuls serves double precision, for which a TPU has no FFT. It is Cooley and Tukey's
// split of the last dimension in two, down to matmuls with the transform's matrix.
func fourierByMatMuls(x hlo.Value) hlo.Value {
	b, last := x.Builder(), x.Rank()-1
	length := x.Dim(last)
	outer := int(math.Sqrt(float64(length)))
	for length%outer != 0 {
		outer--
	}
	if length <= directLength || outer == 1 {
		if length > longestPrime {
			aten.Decline("the length has the large prime factor %d", length)
		}
		return x.Dot(rootsOfUnity(b, length, length, x.Size(last)), hlo.Contraction{Left: []int{last}, Right: []int{0}})
	}
	inner := length / outer
	grid := x.Reshape(slices.Concat(x.Dims()[:last], []int{outer, inner})...)
	twiddled := fourierByMatMuls(transposed(grid)).Mul(rootsOfUnity(b, inner, outer, x.Size(last)))
	return transposed(fourierByMatMuls(transposed(twiddled))).Reshape(x.Dims()...)
}

// rootsOfUnity returns exp(-2πi row column / period).
func rootsOfUnity(b *hlo.Builder, rows, columns int, period hlo.Value) hlo.Value {
	dims := []int{rows, columns}
	steps := b.Iota(hlo.Int64, dims, 0).Mul(b.Iota(hlo.Int64, dims, 1)).Rem(period)
	angle := steps.Convert(hlo.Float64).Div(period.Convert(hlo.Float64)).Mul(-2 * math.Pi)
	return angle.Cos().Complex(angle.Sin())
}
