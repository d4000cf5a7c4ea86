package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// nn.SyncBatchNorm calls these around its collectives. They have no CPU kernel, and follow CUDA's:
// statistics have one entry for each channel, and are Float32 beside a narrow input.
func init() {
	aten.RegisterN("batch_norm_stats", func(c *aten.Call) []hlo.Value {
		s := channelsOf(c)
		mean := s.x.Mean(s.over...)
		variance := s.x.Sub(mean.Unsqueeze(s.over...)).Square().Mean(s.over...)
		return []hlo.Value{mean, variance.Add(c.Scalar("eps", s.x.DType())).Rsqrt()}
	})
	aten.RegisterN("batch_norm_gather_stats_with_counts", func(c *aten.Call) []hlo.Value {
		dtype := c.Tensor("mean").DType()
		means, counts, eps := c.Tensor("mean"), c.Tensor("counts").Convert(dtype).Unsqueeze(1), c.Scalar("eps", dtype)
		total := counts.Sum(0)
		mean := means.Mul(counts).Sum(0).Div(total)
		variances := means.Const(1).Div(c.Tensor("invstd").Square()).Sub(eps)
		squares := variances.Add(means.Sub(mean).Square()).Mul(counts).Sum(0)
		track := func(name string, value hlo.Value) {
			if c.Has(name) {
				old := c.Tensor(name).Convert(dtype)
				c.Update(name, old.Add(value.Sub(old).Mul(c.Scalar("momentum", dtype))))
			}
		}
		track("running_mean", mean)
		track("running_var", squares.Div(total.Sub(1)))
		return []hlo.Value{mean, squares.Div(total).Add(eps).Rsqrt()}
	})
	aten.Register("batch_norm_elemt", func(c *aten.Call) hlo.Value {
		s := channelsOf(c)
		c.StridesLike(0, "input")
		return s.centred().Mul(s.each("invstd", 1)).Mul(s.each("weight", 1)).Add(s.each("bias", 0))
	})
	aten.RegisterN("batch_norm_backward_reduce", func(c *aten.Call) []hlo.Value {
		s, grad := channelsOf(c), c.RealOpMath("grad_out")
		sum, moment := grad.Sum(s.over...), grad.Mul(s.centred()).Sum(s.over...)
		results := make([]hlo.Value, 4)
		if c.Bool("input_g") {
			results[0], results[1] = sum, moment
		}
		if c.Bool("weight_g") {
			results[2] = moment.Mul(s.each("invstd", 1).Flatten()).Convert(c.View("weight").DType)
		}
		if c.Bool("bias_g") {
			results[3] = sum.Convert(c.View("weight").DType)
		}
		return results
	})
	aten.Register("batch_norm_backward_elemt", func(c *aten.Call) hlo.Value {
		s, grad := channelsOf(c), c.RealOpMath("grad_out")
		total, invstd := c.Tensor("count").Convert(grad.DType()).Flatten().Sum(0), s.each("invstd", 1)
		shared := s.each("sum_dy", 0).Add(s.centred().Mul(invstd.Square()).Mul(s.each("sum_dy_xmu", 0))).Div(total)
		c.StridesLike(0, "input")
		return grad.Sub(shared).Mul(invstd).Mul(s.each("weight", 1))
	})
}

// channels is an input whose second dimension is kept, while the others are reduced over.
type channels struct {
	c    *aten.Call
	x    hlo.Value
	over []int
}

func channelsOf(c *aten.Call) channels {
	x := c.RealOpMath("input")
	return channels{c, x, hlo.Others(x.Rank(), 1)}
}

// each returns an argument with one entry for each channel, shaped to broadcast, or else a number.
func (s channels) each(name string, absent int) hlo.Value {
	if !s.c.Has(name) {
		return s.x.Const(absent)
	}
	return s.c.Tensor(name).Convert(s.x.DType()).Unsqueeze(s.over...)
}

func (s channels) centred() hlo.Value { return s.x.Sub(s.each("mean", 0)) }
