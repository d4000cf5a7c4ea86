package hlo

import "math"

// IsInf reports whether a real float is infinite.
func (x Value) IsInf() Value { return x.Abs().Eq(math.Inf(1)) }

// isNegative holds for -0 too. The sign survives a conversion, and a TPU has no bits of a float64 to show.
func (x Value) isNegative() Value { return x.Convert(Float32).Bitcast(Int32).Lt(0) }

// timesSignOf negates x wherever y is negative.
func (x Value) timesSignOf(y Value) Value { return y.isNegative().Select(x.Neg(), x) }

func (x Value) withSignOf(y Value) Value { return x.Abs().timesSignOf(y) }

// flushed turns a denormal into a zero. XLA's arithmetic does that by itself, but the functions that it
// takes from the C library tell the two apart by their bits, and then go wrong.
func (x Value) flushed() Value { return x.Eq(0).Select(x.Mul(0), x) }

// Hypot is √(x² + y²).
func (x Value) Hypot(y Value) Value {
	length, unit := lengthInUnits(x, y)
	return length.Mul(unit)
}

// lengthInUnits gives Hypot as a product. The unit is 1, unless the squares might overflow or vanish. The range
// is that of float32 for either dtype, since a TPU's float64 has no wider one.
func lengthInUnits(x, y Value) (length, unit Value) {
	long := x.Abs().Max(y.Abs())
	unit = long.Gt(0x1p48).Or(long.Lt(0x1p-48)).And(long.Ne(0)).Select(long, 1)
	isInfinite := x.IsInf().Or(y.IsInf())
	return isInfinite.Select(math.Inf(1), x.Div(unit).Square().Add(y.Div(unit).Square()).Sqrt()), unit
}

// ExactSquare returns the rounded square of x, and what the rounding lost. It is Dekker's product,
// which splits x into halves whose products are exact.
func (x Value) ExactSquare() (square, lost Value) {
	spread := x.Mul(math.Ldexp(1, (x.DType().SignificandBits()+1)/2) + 1)
	high := spread.Sub(spread.Sub(x))
	low := x.Sub(high)
	square = x.Square()
	return square, high.Square().Sub(square).Add(high.Add(high).Mul(low)).Add(low.Square())
}

// nearOverflow reports whether exp(x) overflows, or is about to.
func (x Value) nearOverflow() Value { return x.Gt(math.Log(x.DType().LargestFloat()) - 1) }

// expTimes is exp(x)·factor. It is finite wherever that product is, and a zero factor stays zero.
func (x Value) expTimes(factor Value) Value {
	isLarge := x.nearOverflow()
	grown := isLarge.Select(x.Mul(0.5), x).Exp()
	return factor.Eq(0).Select(factor, factor.Mul(grown).Mul(isLarge.Select(grown, 1)))
}

// hyperbolic holds sinh(x) and cosh(x) as multiples of a scale, which is 1 unless they might overflow.
type hyperbolic struct{ sinh, cosh, scale Value }

// XLA's own sinh and cosh add log ½ to x, and the rounding of that sum costs them up to six bits.
func hyperbolicOf(x Value) hyperbolic {
	size := x.Abs()
	isLarge := size.nearOverflow()
	grown := isLarge.Select(size.Mul(0.5), size).Exp()
	rising, falling := grown.Mul(0.5), x.Const(0.5).Div(grown)
	// Below 1 that difference cancels, so the Taylor series takes over.
	square, series := size.Square(), x.Const(0)
	for k := x.DType().Size()*2 + 1; k > 1; k -= 2 {
		series = series.Add(1).Mul(square).Mul(1 / float64(k*(k-1)))
	}
	sinh := size.Lt(1).Select(size.Add(size.Mul(series)), rising.Sub(falling))
	return hyperbolic{sinh.timesSignOf(x), rising.Add(falling), isLarge.Select(grown, 1)}
}

// times is wave·scale·factor, for sinh or cosh as the wave. A zero factor gives zero, whatever the wave.
func (h hyperbolic) times(wave, factor Value) Value {
	return factor.Eq(0).Select(factor.timesSignOf(wave), wave.Mul(factor).Mul(h.scale))
}
