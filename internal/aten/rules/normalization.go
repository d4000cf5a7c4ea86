package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.RegisterN("native_layer_norm", func(c *aten.Call) []hlo.Value {
		n := layerNorm(c)
		mean, rstd := n.standardising()
		return []hlo.Value{n.affine(n.x.Sub(mean).Mul(rstd)), mean.Convert(n.stateDType), rstd.Convert(n.stateDType)}
	}).Branching(lacksEpsilon)
	aten.RegisterN("native_layer_norm_backward", func(c *aten.Call) []hlo.Value {
		n := layerNorm(c)
		return n.gradients(n.statistic("mean"), n.statistic("rstd"), true)
	})

	aten.RegisterN("native_group_norm", func(c *aten.Call) []hlo.Value {
		n := groupNorm(c)
		mean, rstd := n.standardising()
		y := n.affine(n.x.Sub(mean).Mul(rstd)).Reshape(c.View("input").Sizes...)
		return []hlo.Value{y, mean.Squeeze(n.over...).Convert(n.stateDType), rstd.Squeeze(n.over...).Convert(n.stateDType)}
	}).Varying("N", "HxW").Branching(lacksEpsilon)
	aten.RegisterN("native_group_norm_backward", func(c *aten.Call) []hlo.Value {
		n := groupNorm(c)
		return n.gradients(n.statistic("mean"), n.statistic("rstd"), true)
	}).Varying("N", "HxW")

	aten.RegisterN("native_batch_norm _native_batch_norm_legit", func(c *aten.Call) []hlo.Value { return batchNorm(c).batchForward(c.Bool("training")) }).
		Branching(lacksEpsilon)
	for name, training := range map[string]bool{"_batch_norm_with_update": true, "_batch_norm_no_update": false} {
		// The last result is scratch space for cuDNN.
		aten.RegisterN(name, func(c *aten.Call) []hlo.Value {
			return append(batchNorm(c).batchForward(training), c.Zeros(hlo.Uint8, 0))
		}).Branching(lacksEpsilon)
	}
	aten.RegisterN("native_batch_norm_backward", func(c *aten.Call) []hlo.Value { return batchNorm(c).batchBackward(c.Bool("train"), "save_invstd") })
	aten.RegisterN("batch_norm_backward", func(c *aten.Call) []hlo.Value { return batchNorm(c).batchBackward(c.Bool("update"), "save_var") })
	aten.RegisterN("batch_norm_update_stats", func(c *aten.Call) []hlo.Value {
		n := batchNorm(c)
		mean, variance := n.trackedMoments()
		return []hlo.Value{mean.Flatten().Convert(n.stateDType), variance.Flatten().Convert(n.stateDType)}
	})

	aten.RegisterN("_weight_norm_interface", func(c *aten.Call) []hlo.Value {
		v, g := c.RealOpMath("v"), c.RealOpMath("g")
		over := hlo.Others(v.Rank(), c.Dim("dim", v.Rank()))
		norms := reduction{v.Abs(), over, true}.norm(2)
		return []hlo.Value{c.Narrowed(v.Mul(g.Reshape(norms.Dims()...).Div(norms))), norms.Reshape(g.Dims()...)}
	})
	aten.RegisterN("_weight_norm_interface_backward", func(c *aten.Call) []hlo.Value {
		grad, v, g := c.RealOpMath("grad_w"), c.RealOpMath("saved_v"), c.RealOpMath("saved_g")
		over := hlo.Others(v.Rank(), c.Dim("dim", v.Rank()))
		norms := c.Tensor("saved_norms").Convert(v.DType()).Flatten().Unsqueeze(over...)
		toGain := grad.Mul(v).Sum(over...).Unsqueeze(over...).Div(norms)
		toDirection := grad.Sub(v.Mul(toGain.Div(norms))).Mul(g.Reshape(norms.Dims()...).Div(norms))
		return allNarrowed(c, toDirection, toGain.Reshape(g.Dims()...))
	})
}

// normalization standardises x over some dimensions, then scales and shifts it along others.
type normalization struct {
	c           *aten.Call
	x           hlo.Value
	over, along []int
	// parameterDims is the size of the weight and the bias.
	parameterDims []int
	// stateDType is that of the parameters and statistics: the input's, or Float32 beside a narrow input.
	stateDType hlo.DType
	// scales has the variance taken with care for its range, which costs two more passes.
	scales bool
}

func newNormalization(c *aten.Call, x hlo.Value, over, along []int) normalization {
	n := normalization{c, x, over, along, hlo.Pick(x.Dims(), along), c.NarrowDType, c.Branch() == 1}
	for _, name := range []string{"running_mean", "bias", "weight"} {
		if c.Has(name) {
			n.stateDType = c.View(name).DType
		}
	}
	c.Require(n.stateDType == c.NarrowDType || n.stateDType == x.DType(), "%v parameters do not suit %v input", n.stateDType, c.NarrowDType)
	return n
}

func layerNorm(c *aten.Call) normalization {
	x, shape := c.RealOpMath("input"), c.Ints("normalized_shape")
	lead := x.Rank() - len(shape)
	c.Require(len(shape) > 0 && lead >= 0 && slices.Equal(x.Dims()[lead:], shape), "the input does not end in %v", shape)
	return newNormalization(c, x, hlo.Range(lead, x.Rank()), hlo.Range(lead, x.Rank()))
}

func batchNorm(c *aten.Call) normalization {
	x := c.RealOpMath("input")
	c.Require(c.Has("running_mean") == c.Has("running_var"), "it needs both running statistics, or neither")
	if v := c.View("input"); !v.IsContiguous() {
		c.FormatLike(0, "input")
	}
	n := newNormalization(c, x, hlo.Others(x.Rank(), 1), []int{1})
	// The CPU's general kernel keeps the variance in float64.
	n.scales = n.scales || !n.isPacked()
	return n
}

// groupNorm sees its input as [batch, group, channel in the group, pixel].
func groupNorm(c *aten.Call) normalization {
	x, channels, groups := c.RealOpMath("input"), c.Int("C"), c.Int("group")
	c.Require(groups > 0 && channels%groups == 0 && x.Dim(1) == channels, "%v has no %d groups of %d channels", x.Type(), groups, channels)
	batch, pixels := x.Dim(0), hlo.Product(x.Dims()[2:])
	c.EachCall("N and HxW do not match the input", func(a aten.Args) bool { return a.Get("N").Int == batch && a.Get("HxW").Int == pixels })
	c.FormatLike(0, "input")
	n := newNormalization(c, x.Reshape(batch, groups, channels/groups, pixels), []int{2, 3}, []int{1, 2})
	n.parameterDims = []int{channels}
	return n
}

func (n normalization) batchForward(training bool) []hlo.Value {
	if !training {
		unused := n.c.Zeros(n.stateDType, 0)
		return []hlo.Value{n.batchOutput(n.runningStatistics()), unused, unused}
	}
	mean, variance := n.trackedMoments()
	rstd := n.stored(n.reciprocalDeviation(variance))
	return []hlo.Value{n.batchOutput(mean, rstd), mean.Flatten().Convert(n.stateDType), rstd.Flatten().Convert(n.stateDType)}
}

// stored rounds an intermediate that the CPU keeps in bfloat16. In float16 some would overflow.
func (n normalization) stored(x hlo.Value) hlo.Value {
	if n.stateDType != hlo.BFloat16 {
		return x
	}
	return aten.Widened(x.Convert(hlo.BFloat16))
}

// isPacked tells the CPU's fused batch norm from its general one, which rounds at other steps.
func (n normalization) isPacked() bool {
	v := n.c.View("input")
	return v.IsContiguous() || aten.SuggestsChannelsLast(v) && v.IsDense()
}

func (n normalization) batchOutput(mean, rstd hlo.Value) hlo.Value {
	if n.isPacked() {
		return n.affine(n.x.Sub(mean).Mul(rstd))
	}
	return n.shifted(n.stored(n.weighted(n.stored(n.stored(n.x.Sub(mean)).Mul(rstd)))))
}

func (n normalization) batchBackward(training bool, savedRstd string) []hlo.Value {
	if training {
		return n.gradients(n.statistic("save_mean"), n.statistic(savedRstd), true)
	}
	mean, rstd := n.runningStatistics()
	return n.gradients(mean, rstd, false)
}

func (n normalization) trackedMoments() (mean, variance hlo.Value) {
	n.c.Require(!n.x.IsEmpty(), "training needs at least one element")
	mean, variance = n.moments()
	count := n.x.Size(n.over...).Convert(mean.DType())
	unbiased := variance.Mul(count.Div(count.Sub(1)))
	if n.stateDType == hlo.BFloat16 && n.isPacked() {
		squares := n.stored(variance.Mul(count))
		variance, unbiased = n.stored(squares.Div(n.stored(count))), n.stored(squares.Div(n.stored(count.Sub(1))))
	}
	mean = n.stored(mean)
	n.track("running_mean", mean)
	n.track("running_var", unbiased)
	return mean, variance
}

// statistic returns an argument that the forward op saved, shaped to broadcast against x.
func (n normalization) statistic(name string) hlo.Value {
	return aten.Widened(n.c.Tensor(name)).Reshape(hlo.Pick(n.x.Dims(), hlo.Others(n.x.Rank(), n.over...))...).Unsqueeze(n.over...)
}

func (n normalization) mean(x hlo.Value) hlo.Value { return x.Mean(n.over...).Unsqueeze(n.over...) }

// moments takes two passes, since one pass cancels badly when the mean is large.
func (n normalization) moments() (mean, variance hlo.Value) {
	if n.scales {
		s := n.spread()
		return s.mean, s.variance()
	}
	mean = n.mean(n.x)
	return mean, n.mean(n.x.Sub(mean).Square())
}

func (n normalization) spread() spread { return reduction{n.x, n.over, true}.spread(0) }

// lacksEpsilon marks the calls whose eps is too small to hide the squares that vanish. It is the branch of each forward rule.
func lacksEpsilon(a aten.Args) int { return aten.BoolArg(a.Get("eps").AsFloat() < 0x1p-60).Int }

func (n normalization) standardising() (mean, rstd hlo.Value) {
	if n.scales {
		mean, variance := n.moments()
		return mean, n.reciprocalDeviation(variance)
	}
	// A fixed scale costs no pass, and keeps deviations of up to 1e21 in range. Beyond that the CPU gives NaN too.
	const scale = 0x1p-20
	mean = n.mean(n.x)
	variance := n.mean(n.x.Sub(mean).Mul(scale).Square())
	rstd = variance.Add(n.c.Scalar("eps", variance.DType()).Mul(scale * scale)).Rsqrt().Mul(scale)
	return mean, infinite(variance).Select(math.NaN(), rstd)
}

// reciprocalDeviation is 1 / sqrt(variance + eps).
func (n normalization) reciprocalDeviation(variance hlo.Value) hlo.Value {
	eps := n.c.Scalar("eps", variance.DType())
	if !n.scales {
		return variance.Add(eps).Rsqrt()
	}
	// In the scaled units eps may overflow, and then it is all that counts.
	s := n.spread()
	total := s.scaledVariance.Add(eps.Mul(s.scale).Mul(s.scale))
	return infinite(total).Select(eps.Rsqrt(), total.Rsqrt().Mul(s.scale))
}

// parameter returns an argument that lies along n.along, shaped to broadcast against x.
func (n normalization) parameter(name string) hlo.Value {
	p := n.c.Tensor(name)
	n.c.Require(p.Type().Equal(hlo.Type{DType: n.stateDType, Dims: n.parameterDims}), "%s cannot be %v", name, p.Type())
	return aten.Widened(p).Reshape(hlo.Pick(n.x.Dims(), n.along)...).Unsqueeze(hlo.Others(n.x.Rank(), n.along...)...)
}

func (n normalization) weighted(x hlo.Value) hlo.Value {
	if n.c.Has("weight") {
		return x.Mul(n.parameter("weight"))
	}
	return x
}

func (n normalization) affine(standard hlo.Value) hlo.Value { return n.shifted(n.weighted(standard)) }

func (n normalization) shifted(y hlo.Value) hlo.Value {
	if n.c.Has("bias") {
		y = y.Add(n.parameter("bias"))
	}
	return n.c.Narrowed(y)
}

func (n normalization) runningStatistics() (mean, rstd hlo.Value) {
	n.c.Require(n.c.Has("running_mean"), "evaluation needs running statistics")
	mean, variance := n.parameter("running_mean"), n.parameter("running_var").Add(n.c.Scalar("eps", n.x.DType()))
	if n.isPacked() {
		return mean, variance.Rsqrt()
	}
	return mean, n.stored(reciprocal(n.stored(n.stored(variance).Sqrt())))
}

// track moves a running statistic, if there is one, towards the batch's.
func (n normalization) track(name string, batch hlo.Value) {
	if n.c.Has(name) {
		momentum := n.c.Scalar("momentum", batch.DType())
		n.c.Update(name, batch.Mul(momentum).Add(n.parameter(name).Mul(momentum.Neg().Add(1))).Flatten())
	}
}

// gradients returns those of the input, weight and bias. Statistics that were taken from the input
// pass on a gradient of their own.
func (n normalization) gradients(mean, rstd hlo.Value, fromInput bool) []hlo.Value {
	grad, standard := n.c.RealOpMath("grad_out"), n.x.Sub(mean).Mul(rstd)
	dims := n.c.View("input").Sizes
	n.c.Require(slices.Equal(grad.Dims(), dims), "the gradient does not match the input")
	grad = grad.Reshape(n.x.Dims()...)
	toInput := n.weighted(grad)
	if fromInput {
		toInput = toInput.Sub(n.mean(toInput)).Sub(standard.Mul(n.mean(toInput.Mul(standard))))
	}
	across := hlo.Others(n.x.Rank(), n.along...)
	toInput = n.c.Narrowed(toInput.Mul(rstd)).Reshape(dims...)
	n.c.NarrowDType = n.stateDType
	return wanted(n.c, toInput, grad.Mul(standard).Sum(across...).Reshape(n.parameterDims...), grad.Sum(across...).Reshape(n.parameterDims...))
}
