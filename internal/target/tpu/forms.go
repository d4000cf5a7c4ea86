package tpu

import (
	"math"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// JAX passes a tuple above this many arguments.
const mostArguments = 2000

// takeForms replaces the primitives that a TPU refuses or runs badly. Check looks for the same ones.
var takeForms = target.Rewriting("take the forms of a TPU", func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if rewrite := forms[in.Name()]; rewrite != nil {
		if result := rewrite(in, operands); result.Exists() {
			return []hlo.Value{result}
		}
	}
	return nil
})

// A rewrite declines by returning the zero Value.
var forms = map[string]func(hlo.Instr, []hlo.Value) hlo.Value{
	"stablehlo.bitcast_convert": bitsOfFloat64,
	"stablehlo.dynamic_slice":   constantSlice,
	"stablehlo.gather":          gatherByComparing,
	"stablehlo.scatter":         scatterByComparing,
	// JAX avoids a TPU's own logistic before TPU 8, since it is less accurate.
	"stablehlo.logistic": func(_ hlo.Instr, x []hlo.Value) hlo.Value { return x[0].Const(1).Div(x[0].Neg().Exp().Add(1)) },
}

func constantSlice(in hlo.Instr, operands []hlo.Value) hlo.Value {
	x, counts := operands[0], in.Results()[0].Dims
	starts := make([]int, x.Rank())
	for d := range starts {
		start, isConstant := operands[1+d].Int()
		if !isConstant {
			return hlo.Value{}
		}
		starts[d] = min(max(start, 0), x.Dim(d)-counts[d])
	}
	return x.Slice(starts, counts, hlo.Repeat(1, x.Rank()))
}

// A TPU holds a float64 as two float32, and so has no bits of it to show. They are worked out by arithmetic instead.
// A denormal gives the bits of zero, and a NaN loses its payload.
func bitsOfFloat64(in hlo.Instr, operands []hlo.Value) hlo.Value {
	const fractionBits, bias = 52, 1023
	x := operands[0]
	if x.DType() != hlo.Float64 {
		return hlo.Value{}
	}
	// Halving steps bring the magnitude into [1, 2). On a TPU the widest factors are zero and infinity, and are never chosen.
	magnitude, exponent := x.Abs(), x.Builder().Int(hlo.Int64, bias).BroadcastTo(x.Dims())
	for step := 512; step >= 1; step /= 2 {
		isLarge, isSmall := magnitude.Ge(math.Ldexp(1, step)), magnitude.Lt(math.Ldexp(2, -step))
		magnitude = isLarge.Select(magnitude.Mul(math.Ldexp(1, -step)), isSmall.Select(magnitude.Mul(math.Ldexp(1, step)), magnitude))
		exponent = isLarge.Select(exponent.Add(step), isSmall.Select(exponent.Sub(step), exponent))
	}
	bits := exponent.ShiftLeft(fractionBits).Or(magnitude.Sub(1).Mul(1 << fractionBits).Convert(hlo.Int64))
	const infinity, quiet = (2*bias + 1) << fractionBits, 1 << (fractionBits - 1)
	bits = x.IsFinite().Select(x.Eq(0).Select(0, bits), x.IsNaN().Select(bits.Const(infinity|quiet), infinity))
	isNegative := x.Convert(hlo.Float32).Bitcast(hlo.Int32).Lt(0)
	return isNegative.Select(bits.Or(math.MinInt64), bits).Bitcast(in.Results()[0].DType)
}
