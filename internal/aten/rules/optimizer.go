package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	fusedOptimizer("_fused_adam", func(s optimizerStep) { adam(s, s.param, s.decayedGradient()) })
	fusedOptimizer("_fused_adamw", func(s optimizerStep) {
		adam(s, s.param.Mul(s.param.Const(1).Sub(s.number("lr").Mul(s.number("weight_decay")))), s.grad)
	})
	fusedOptimizer("_fused_sgd", func(s optimizerStep) {
		grad := s.decayedGradient()
		if len(s.c.Arg("momentum_buffer_list").Items) > 0 {
			velocity := grad
			if !s.c.Bool("is_first_step") {
				velocity = s.state("momentum_buffer_list").Mul(s.number("momentum")).Add(grad.Mul(s.derived("dampening", complement)))
			}
			s.store("momentum_buffer_list", velocity)
			if s.c.Bool("nesterov") {
				velocity = grad.Add(velocity.Mul(s.number("momentum")))
			}
			grad = velocity
		}
		s.store("self", s.param.Sub(grad.Mul(s.number("lr"))))
	})
	fusedOptimizer("_fused_adagrad", func(s optimizerStep) {
		grad := s.decayedGradient()
		squares := s.state("state_sums").Add(grad.Square())
		rate := s.number("lr").Div(s.count().Sub(1).Mul(s.number("lr_decay")).Add(1))
		s.store("state_sums", squares)
		s.store("self", s.param.Sub(grad.Mul(rate).Div(squares.Sqrt().Add(s.number("eps")))))
	})

	aten.RegisterN("_amp_foreach_non_finite_check_and_unscale", func(c *aten.Call) []hlo.Value {
		found, scale := soleElement(c, "found_inf", hlo.Float32), soleElement(c, "inv_scale", hlo.Float32)
		for i, grad := range c.Tensors("self") {
			grad = aten.Widened(grad)
			found = anywhere(grad.IsFinite().Not()).Select(1, found)
			c.UpdateItem("self", i, grad.Mul(scale.Convert(grad.DType())))
		}
		c.Update("found_inf", found.Reshape(c.View("found_inf").Sizes...))
		return nil
	})
	aten.RegisterN("_amp_update_scale", func(c *aten.Call) []hlo.Value {
		scale, overflowed := soleElement(c, "self", hlo.Float32), soleElement(c, "found_inf", hlo.Float32).Ne(0)
		successes := soleElement(c, "growth_tracker", hlo.Int32).Add(1)
		due := successes.Eq(c.Scalar("growth_interval", hlo.Int32))
		grown := scale.Mul(c.Scalar("scale_growth_factor", hlo.Float32))
		scale = overflowed.Select(scale.Mul(c.Scalar("scale_backoff_factor", hlo.Float32)), due.And(grown.IsFinite()).Select(grown, scale))
		c.Update("growth_tracker", overflowed.Or(due).Select(0, successes).Reshape(c.View("growth_tracker").Sizes...))
		return []hlo.Value{scale.Reshape(c.View("self").Sizes...)}
	}).Varying("growth_interval")
}

func soleElement(c *aten.Call, name string, dtype hlo.DType) hlo.Value {
	c.Require(c.View(name).DType == dtype, "%s must be %v", name, dtype)
	return c.Tensor(name).Reshape()
}

// optimizerStep is the update of one parameter, in the dtype that it computes in.
type optimizerStep struct {
	c     *aten.Call
	index int
	// grad has been unscaled, and negated to maximise.
	param, grad hlo.Value
	// numbers is shared by all parameters, so that a call passes each hyperparameter once.
	numbers map[hyperparameter]hlo.Value
}

type hyperparameter struct {
	name  string
	form  numberForm
	dtype hlo.DType
}

// numberForm is a function of a hyperparameter that the host computes, in double precision.
type numberForm int

const (
	asGiven numberForm = iota
	complement
	logarithmic
)

func fusedOptimizer(name string, update func(optimizerStep)) {
	aten.RegisterN(name, func(c *aten.Call) []hlo.Value {
		params, numbers := c.Tensors("self"), map[hyperparameter]hlo.Value{}
		c.Require(len(c.Views("grads")) == len(params), "each parameter needs one gradient")
		for i, param := range params {
			c.Require(param.DType().IsFloat(), "parameters must be floats")
			s := optimizerStep{c: c, index: i, param: aten.Widened(param), numbers: numbers}
			s.grad = s.state("grads")
			if c.Has("grad_scale") {
				s.grad = s.grad.Div(s.number("grad_scale"))
				s.store("grads", s.grad)
			}
			if c.Bool("maximize") {
				s.grad = s.grad.Neg()
			}
			update(s)
		}
		return nil
	})
}

func (s optimizerStep) number(name string) hlo.Value { return s.derived(name, asGiven) }

func (s optimizerStep) derived(name string, form numberForm) hlo.Value {
	key := hyperparameter{name, form, s.param.DType()}
	switch {
	case s.numbers[key].Exists():
	case form == complement:
		s.numbers[key] = s.c.Derive(key.dtype, func(a aten.Args) aten.Arg { return aten.FloatArg(1 - a.Get(name).AsFloat()) })
	case form == logarithmic:
		s.numbers[key] = s.c.Derive(key.dtype, func(a aten.Args) aten.Arg { return aten.FloatArg(math.Log(a.Get(name).AsFloat())) })
	default:
		s.numbers[key] = s.c.Scalar(name, key.dtype).Reshape()
	}
	return s.numbers[key]
}

func (s optimizerStep) state(name string) hlo.Value {
	x := s.c.Item(name, s.index)
	s.c.Require(aten.Widened(x).Type().Equal(s.param.Type()), "a tensor of %s is unlike its parameter", name)
	return aten.Widened(x)
}

// count is the number of this step, from one.
func (s optimizerStep) count() hlo.Value {
	return s.c.Item("state_steps", s.index).Convert(s.param.DType()).Reshape()
}

// store writes a tensor, unless the gradient scaler found an overflow.
func (s optimizerStep) store(name string, value hlo.Value) {
	if s.c.Has("found_inf") {
		value = s.number("found_inf").Eq(1).Select(aten.Widened(s.c.Item(name, s.index)), value)
	}
	s.c.UpdateItem(name, s.index, value)
}

func (s optimizerStep) decayedGradient() hlo.Value {
	decay := s.number("weight_decay")
	return decay.Eq(0).Select(s.grad, s.grad.Add(s.param.Mul(decay)))
}

func adam(s optimizerStep, param, grad hlo.Value) {
	mean := between(s.state("exp_avgs"), grad, s.derived("beta1", complement))
	squares := s.state("exp_avg_sqs").Mul(s.number("beta2")).Add(grad.Mul(s.derived("beta2", complement)).Mul(grad))
	s.store("exp_avgs", mean)
	s.store("exp_avg_sqs", squares)
	if s.c.Bool("amsgrad") {
		squares = squares.Max(s.state("max_exp_avg_sqs"))
		s.store("max_exp_avg_sqs", squares)
	}
	// This is 1 - beta^count, of which a power in single precision would keep only four digits.
	correction := func(beta string) hlo.Value { return s.derived(beta, logarithmic).Mul(s.count()).Expm1().Neg() }
	spread := squares.Sqrt().Div(correction("beta2").Sqrt()).Add(s.number("eps"))
	s.store("self", param.Sub(mean.Mul(s.number("lr").Div(correction("beta1"))).Div(spread)))
}
