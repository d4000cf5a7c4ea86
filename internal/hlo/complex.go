package hlo

import "math"

// Complex functions are spelled out in their parts. XLA's own lose a part that is much smaller than the
// other, overflow on the way to finite results, and make NaN of zero times infinity. At infinity and NaN,
// these give what Annex G of the C standard asks, except where PyTorch has a formula of its own.

// onParts applies a real primitive, or its formula for complex numbers.
func (x Value) onParts(op *elementwise, formula func(re, im Value) Value) Value {
	if x.DType().IsComplex() {
		return formula(x.Real(), x.Imag())
	}
	return op.unary(x)
}

// swapped turns an odd circular function into its hyperbolic twin, when applied before and after it.
func (x Value) swapped() Value { return x.Imag().Complex(x.Real()) }

func (x Value) hasInfinitePart() Value { return x.Real().IsInf().Or(x.Imag().IsInf()) }

func largestPart(z Value) Value { return z.Real().Abs().Max(z.Imag().Abs()) }

// complexProduct rounds each of its four products, as PyTorch does. So z·conj(z) is exactly real.
func complexProduct(x, y Value) Value {
	a, b, c, d := x.Real(), x.Imag(), y.Real(), y.Imag()
	return a.Mul(c).Sub(b.Mul(d)).Complex(a.Mul(d).Add(b.Mul(c)))
}

// complexQuotient is Smith's method, which divides through by the larger part of y.
func complexQuotient(x, y Value) Value {
	a, b, c, d := x.Real(), x.Imag(), y.Real(), y.Imag()
	// Where there is room, both are scaled up, which keeps a tiny part's product with the ratio from being flushed.
	scale := largestPart(x).Max(largestPart(y)).Lt(0x1p60).Select(a.Const(0x1p60), 1)
	a, b, c, d = a.Mul(scale), b.Mul(scale), c.Mul(scale), d.Mul(scale)
	isWide, isZero := c.Abs().Ge(d.Abs()), c.Eq(0).And(d.Eq(0))
	long, short := isWide.Select(c, d), isWide.Select(d, c)
	ratio := short.Div(long)
	re := isWide.Select(a.Add(b.Mul(ratio)), a.Mul(ratio).Add(b))
	im := isWide.Select(b.Sub(a.Mul(ratio)), b.Mul(ratio).Sub(a))
	divisor := isZero.Select(0, long.Add(short.Mul(ratio)))
	return isZero.Select(a, re).Div(divisor).Complex(isZero.Select(b, im).Div(divisor))
}

func complexSign(x, y Value) Value {
	length := x.Hypot(y)
	return length.Eq(0).Select(0, x.Div(length).Complex(y.Div(length)))
}

func complexExp(x, y Value) Value {
	// With no angle to go by, an infinite radius is still infinite, and a zero one is still zero.
	isLost := x.IsInf().And(y.IsFinite().Not())
	limit := x.Gt(0).Select(x.Complex(math.NaN()), x.Const(0).Complex(x.Const(0).timesSignOf(y)))
	return isLost.Select(limit, x.expTimes(y.Cos()).Complex(x.expTimes(y.Sin())))
}

func complexExpm1(x, y Value) Value {
	versine := y.Mul(0.5).Sin().Square().Mul(2)
	return x.Expm1().Mul(y.Cos()).Sub(versine).Complex(x.Exp().Mul(y.Sin()))
}

func complexLog(x, y Value) Value {
	long, short := x.Abs().Max(y.Abs()), x.Abs().Min(y.Abs())
	// Near the unit circle, x² + y² - 1 cancels, so it needs all the bits of the squares.
	longSquare, longLost := long.ExactSquare()
	shortSquare, shortLost := short.ExactSquare()
	share := shortSquare.Gt(0.25).Select(x.Const(0.5), 0)
	excess := longSquare.Sub(x.Const(1).Sub(share)).Add(shortSquare.Sub(share)).Add(longLost.Add(shortLost))
	isNear := long.Gt(0.5).And(long.Lt(2))
	length, unit := lengthInUnits(x, y)
	return isNear.Select(excess.Log1p().Mul(0.5), length.Log().Add(unit.Log())).Complex(y.Atan2(x))
}

// complexLog1p corrects the logarithm by the ratio of z to what is left of z in 1 + z.
func complexLog1p(x, y Value) Value {
	z, sum := x.Complex(y), x.Add(1)
	log, left := complexLog(sum, y), sum.Sub(1).Complex(y)
	return left.Eq(0).Select(z, left.Eq(z).Select(log, log.Mul(z.Div(left))))
}

func complexSqrt(x, y Value) Value {
	// The scale keeps the sum from overflowing, and its half from being flushed.
	root := x.Abs().Gt(1).Or(y.Abs().Gt(1)).Select(x.Const(0.5), 2)
	a, b := x.Abs().Mul(root.Square()), y.Mul(root.Square())
	larger := a.Add(a.Hypot(b)).Mul(0.5).Sqrt().Div(root)
	smaller := larger.Eq(0).Select(0, y.Abs().Div(larger.Add(larger)))
	re, im := x.Lt(0).Select(smaller, larger), x.Lt(0).Select(larger, smaller)
	return y.IsInf().Select(y.Abs().Complex(y), re.Complex(im.timesSignOf(y)))
}

// complexPower is exp(y·log x). That product is C's, which lets an infinity or an overflow prevail over a NaN part.
func complexPower(x, y Value) Value {
	log := x.Log()
	product := y.Mul(log)
	direction := func(z Value) Value {
		of := func(part Value) Value {
			return z.hasInfinitePart().Select(part.IsInf().Select(part.Sign(), 0), part.IsNaN().Select(0, part))
		}
		return of(z.Real()).Complex(of(z.Imag()))
	}
	heading := direction(y).Mul(direction(log))
	overflows := largestPart(direction(y)).Mul(largestPart(direction(log))).IsInf()
	isLost := product.Real().IsNaN().And(product.Imag().IsNaN()).And(y.hasInfinitePart().Or(log.hasInfinitePart()).Or(overflows))
	return isLost.Select(heading.Real().Mul(math.Inf(1)).Complex(heading.Imag().Mul(math.Inf(1))), product).Exp()
}

func complexSinh(x, y Value) Value {
	h := hyperbolicOf(x)
	isLost := y.IsFinite().Not().And(x.Eq(0).Or(x.IsInf()))
	return isLost.Select(x.Eq(0).Select(x, x.Abs()), h.times(h.sinh, y.Cos())).Complex(y.Eq(0).Select(y, h.times(h.cosh, y.Sin())))
}

func complexCosh(x, y Value) Value {
	h, isLost := hyperbolicOf(x), y.IsFinite().Not()
	re := isLost.And(x.IsInf()).Select(x.Abs(), h.times(h.cosh, y.Cos()))
	return re.Complex(isLost.And(x.Eq(0)).Select(0, h.times(h.sinh, y.Sin())))
}

func complexTanh(x, y Value) Value {
	// From here on, the real part rounds to 1 even in double precision.
	const saturation = 20
	h, sin, cos := hyperbolicOf(x), y.Sin(), y.Cos()
	divisor, decay := h.sinh.Square().Add(cos.Square()), x.Abs().Neg().Exp()
	isFar := x.Abs().Gt(saturation).And(y.IsFinite()).Or(x.IsInf())
	re := isFar.Select(x.Sign(), h.sinh.Mul(h.cosh).Div(divisor))
	im := isFar.Select(y.IsFinite().Select(sin.Mul(cos), y.Const(1).timesSignOf(y)).Mul(4).Mul(decay).Mul(decay), sin.Mul(cos).Div(divisor))
	return x.Eq(0).Select(x, re).Complex(y.Eq(0).Select(y, im))
}

// XLA's inverse functions are accurate. But on a branch cut they ignore the sign of zero, and they let a NaN
// in one part go unnoticed in the other.

// orNaN is NaN where z has a NaN part, unless the other part is infinite.
func (x Value) orNaN(z Value) Value {
	return z.IsNaN().And(z.hasInfinitePart().Not()).Select(math.NaN(), x)
}

func complexAsin(z Value) Value {
	w := asinOp.unary(z)
	return z.Real().Eq(0).Select(z.Real(), w.Real().orNaN(z)).Complex(w.Imag().orNaN(z).withSignOf(z.Imag()))
}

func complexAcos(z Value) Value {
	w := acosOp.unary(z)
	return z.Real().Eq(0).Select(math.Pi/2, w.Real().Abs().orNaN(z)).Complex(w.Imag().orNaN(z).withSignOf(z.Imag()).Neg())
}

func complexAcosh(z Value) Value {
	w := complexAcos(z)
	return w.Imag().Abs().Complex(w.Real().timesSignOf(z.Imag()))
}

func complexAtanh(z Value) Value {
	x, y, w := z.Real(), z.Imag(), atanhOp.unary(z)
	re := x.Eq(0).Or(x.IsInf()).Or(y.IsInf()).Select(0, w.Real().orNaN(z))
	// Beside a pole, XLA squares y, which may vanish.
	re = x.Abs().Eq(1).And(y.Abs().Lt(1e-8)).Select(y.Abs().Log().Sub(math.Ln2).Mul(0.5), re)
	return re.withSignOf(x).Complex(y.IsNaN().Select(y, w.Imag().orNaN(z).withSignOf(y)))
}
