package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// These are the calls that PyTorch's CPU kernels may warn of or refuse. To pick too many costs only time.
func init() {
	when := func(names string, picks func(aten.Args) bool) {
		aten.Heed(names, aten.Caution{Picks: picks, Longest: 1})
	}
	always := func(aten.Args) bool { return true }

	// Ops and arguments that are deprecated or in beta.
	when("_aminmax triangular_solve index_reduce", always)
	when("scatter", func(a aten.Args) bool { return a.Get("reduce").Kind != aten.None && a.Get("src").Kind != aten.None })
	// A mask of zeros picks no place, so there must be no values to put either.
	aten.Heed("index index_put _index_put_impl", aten.Caution{Longest: 0, Picks: func(a aten.Args) bool {
		indices := a.At(1).Items
		for i := range indices {
			if indices[i].View.DType == hlo.Uint8 {
				return true
			}
		}
		return false
	}})

	// Results that deterministic mode does not allow, since the last of several writes to one place wins.
	when("max_unpool2d max_unpool3d", always)
	when("put", func(a aten.Args) bool { return a.Get("accumulate").Int == 0 })

	// Results that lose something.
	when("copy", discardsImaginary)
	when("sum nansum prod mean cumsum cumprod", func(a aten.Args) bool {
		return a.At(0).View.DType.IsComplex() && (a.Get("dtype").Kind != aten.None || a.Get("out").Kind != aten.None)
	})
	when("var std var_mean std_mean", lacksDegreesOfFreedom)
	when("random", func(a aten.Args) bool {
		dtype := a.At(0).View.DType
		exact := 1 << dtype.SignificandBits()
		from, to := a.Get("from").Int, a.Get("to").Int
		return dtype.IsFloat() && (min(from, to) <= -exact || max(from, to) > exact)
	})

	// Pointwise ops that do not cast their result to out=, and arguments that a kernel is stricter about than its rule.
	when("abs neg sign sgn ceil floor trunc round frac conj_physical bitwise_not", castsToOut)
	when("elu gelu hardshrink hardsigmoid leaky_relu mish silu softplus softshrink", castsToOut)
	when("lerp", func(a aten.Args) bool {
		return castsToOut(a) || overflows(a.At(2), aten.OpMathType(a.At(0).View.DType))
	})
	when("logit maximum minimum", func(a aten.Args) bool { return overflows(a.At(1), a.At(0).View.DType) })
	when("_fused_sgd", func(a aten.Args) bool {
		return a.Get("momentum").Float == 0 && len(a.Get("momentum_buffer_list").Items) > 0
	})

	aten.Heed("arange", aten.Caution{Longest: aten.TrueSizes, ResizesQuietly: true, Picks: func(a aten.Args) bool {
		out := a.Get("out")
		return out.Kind == aten.Tensor && !out.View.IsEmpty() && out.View.Type().Elements() != rangeLength(a)
	}})
	// For a scalar, whether these warn of a resize depends on more than its result does.
	aten.Heed("kthvalue mode", aten.Caution{Longest: aten.TrueSizes, ResizesQuietly: true, Picks: resizesReduced})
	aten.Heed("range linspace logspace eye randperm bernoulli multinomial addbmm log_sigmoid_forward narrow_copy", aten.Caution{ResizesQuietly: true})
}

// resizesReduced reports an out= that has elements, and not the sizes of the input with one dimension reduced.
func resizesReduced(a aten.Args) bool {
	sizes := a.At(0).View.Sizes
	if dim := a.Get("dim").Int; len(sizes) > 0 {
		dim = (dim%len(sizes) + len(sizes)) % len(sizes)
		sizes = slices.Concat(sizes[:dim], hlo.Repeat(1, a.Get("keepdim").Int), sizes[dim+1:])
	}
	for i, param := range a.Op.Params {
		if out := &a.At(i).View; param.Out && !out.IsEmpty() && !slices.Equal(out.Sizes, sizes) {
			return true
		}
	}
	return false
}

// castsToOut reports an out= that has neither the dtype of the first argument nor that of its real part.
func castsToOut(a aten.Args) bool {
	last := len(a.Values) - 1
	dtype, out := a.At(0).View.DType, a.At(last).View.DType
	return a.Op.Params[last].Out && out != dtype && out != dtype.Real()
}

// overflows reports a finite number that is too large for a float dtype.
func overflows(number *aten.Arg, dtype hlo.DType) bool {
	return dtype.IsFloat() && math.Abs(number.Float) > dtype.LargestFloat() && !math.IsInf(number.Float, 0)
}

// discardsImaginary reports a copy from complex numbers to real ones.
func discardsImaginary(a aten.Args) bool {
	return a.At(1).DType().IsComplex() && !a.At(0).View.DType.IsComplex()
}

// lacksDegreesOfFreedom reports a variance of no more elements than its correction.
func lacksDegreesOfFreedom(a aten.Args) bool {
	sizes, count := a.At(0).View.Sizes, a.At(0).View.Type().Elements()
	if dims := a.Get("dim").Ints; len(dims) > 0 && len(sizes) > 0 {
		count = 1
		for _, dim := range dims {
			count *= sizes[aten.WrapDim(dim, len(sizes))]
		}
	}
	return float64(count) <= orElse(a.Get("correction"), &oneArg).AsFloat()
}
