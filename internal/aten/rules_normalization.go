package aten

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

func init() {
	ruleN("native_layer_norm", func(c *Call) []hlo.Value {
		n := layerNorm(c)
		mean, variance := n.moments()
		rstd := variance.Add(c.Scalar("eps", variance.DType())).Rsqrt()
		return []hlo.Value{n.affine(n.x.Sub(mean).Mul(rstd)), mean.Convert(n.stateDType), rstd.Convert(n.stateDType)}
	})
	ruleN("native_layer_norm_backward", func(c *Call) []hlo.Value {
		n := layerNorm(c)
		statistic := func(name string) hlo.Value { return widened(c.Tensor(name)).Reshape(n.statisticDims()...) }
		return n.gradients(statistic("mean"), statistic("rstd"), true)
	})

	ruleN("native_batch_norm _native_batch_norm_legit", func(c *Call) []hlo.Value {
		n := batchNorm(c)
		if !c.Bool("training") {
			mean, rstd := n.runningStatistics()
			unused := c.Zeros(n.stateDType, 0)
			return []hlo.Value{n.affine(n.x.Sub(mean).Mul(rstd)), unused, unused}
		}
		c.Require(!n.x.IsEmpty(), "training needs at least one element")
		mean, variance := n.moments()
		count := n.x.Size(n.over...).Convert(mean.DType())
		n.track("running_mean", mean)
		n.track("running_var", variance.Mul(count.Div(count.Sub(1))))
		rstd := variance.Add(c.Scalar("eps", variance.DType())).Rsqrt()
		return []hlo.Value{n.affine(n.x.Sub(mean).Mul(rstd)), mean.Flatten().Convert(n.stateDType), rstd.Flatten().Convert(n.stateDType)}
	})
	ruleN("native_batch_norm_backward", func(c *Call) []hlo.Value {
		n := batchNorm(c)
		if c.Bool("train") {
			return n.gradients(n.parameter("save_mean"), n.parameter("save_invstd"), true)
		}
		mean, rstd := n.runningStatistics()
		return n.gradients(mean, rstd, false)
	})
}

// normalization standardises x over some dimensions, then scales and shifts it along others.
type normalization struct {
	c           *Call
	x           hlo.Value
	over, along []int
	// stateDType is that of the parameters and statistics: the input's, or Float32 beside a narrow input.
	stateDType hlo.DType
}

func newNormalization(c *Call, x hlo.Value, over, along []int) normalization {
	n := normalization{c, x, over, along, c.narrow}
	for _, name := range []string{"running_mean", "bias", "weight"} {
		if c.Has(name) {
			n.stateDType = c.View(name).DType
		}
	}
	c.Require(n.stateDType == c.narrow || n.stateDType == x.DType(), "%v parameters do not suit %v input", n.stateDType, c.narrow)
	return n
}

func layerNorm(c *Call) normalization {
	x, shape := c.RealOpMath("input"), c.Ints("normalized_shape")
	lead := x.Rank() - len(shape)
	c.Require(len(shape) > 0 && lead >= 0 && slices.Equal(x.Dims()[lead:], shape), "the input does not end in %v", shape)
	return newNormalization(c, x, hlo.Range(lead, x.Rank()), hlo.Range(lead, x.Rank()))
}

func batchNorm(c *Call) normalization {
	x := c.RealOpMath("input")
	c.Require(c.Has("running_mean") == c.Has("running_var"), "it needs both running statistics, or neither")
	if v := c.View("input"); !v.IsContiguous() {
		c.FormatLike(0, "input")
	}
	return newNormalization(c, x, hlo.Others(x.Rank(), 1), []int{1})
}

func (n normalization) statisticDims() []int {
	dims := slices.Clone(n.x.Dims())
	for _, d := range n.over {
		dims[d] = 1
	}
	return dims
}

func (n normalization) mean(x hlo.Value) hlo.Value { return x.Mean(n.over...).Unsqueeze(n.over...) }

// moments takes two passes, since one pass cancels badly when the mean is large.
func (n normalization) moments() (mean, variance hlo.Value) {
	mean = n.mean(n.x)
	return mean, n.mean(n.x.Sub(mean).Square())
}

// parameter returns an argument that lies along n.along, shaped to broadcast against x.
func (n normalization) parameter(name string) hlo.Value {
	p := n.c.Tensor(name)
	n.c.Require(p.Type().Equal(hlo.Type{DType: n.stateDType, Dims: hlo.Pick(n.x.Dims(), n.along)}), "%s cannot be %v", name, p.Type())
	return widened(p).Unsqueeze(hlo.Others(n.x.Rank(), n.along...)...)
}

func (n normalization) weighted(x hlo.Value) hlo.Value {
	if n.c.Has("weight") {
		return x.Mul(n.parameter("weight"))
	}
	return x
}

func (n normalization) affine(standard hlo.Value) hlo.Value {
	y := n.weighted(standard)
	if n.c.Has("bias") {
		y = y.Add(n.parameter("bias"))
	}
	return n.c.Narrowed(y)
}

func (n normalization) runningStatistics() (mean, rstd hlo.Value) {
	n.c.Require(n.c.Has("running_mean"), "evaluation needs running statistics")
	return n.parameter("running_mean"), n.parameter("running_var").Add(n.c.Scalar("eps", n.x.DType())).Rsqrt()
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
	n.c.Require(grad.Type().Equal(n.x.Type()), "the gradient does not match the input")
	toInput := n.weighted(grad)
	if fromInput {
		toInput = toInput.Sub(n.mean(toInput)).Sub(standard.Mul(n.mean(toInput.Mul(standard))))
	}
	across := hlo.Others(n.x.Rank(), n.along...)
	toInput = n.c.Narrowed(toInput.Mul(rstd))
	n.c.narrow = n.stateDType
	return wanted(n.c, toInput, grad.Mul(standard).Sum(across...), grad.Sum(across...))
}
