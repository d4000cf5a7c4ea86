package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// The values of at::Reduction.
const (
	reduceNone = iota
	reduceMean
	reduceSum
)

func init() {
	for name, ranks := range map[string][]int{"nll_loss": {1, 2}, "nll_loss2d": {4}} {
		aten.RegisterN(name+"_forward", func(c *aten.Call) []hlo.Value {
			x := c.RealOpMath("self")
			t := targetsOf(c, ranks)
			losses := t.chosen.Select(x, 0).Sum(t.classDim).Mul(t.weights).Neg()
			total := t.weights.Sum(losses.AllDims()...)
			switch reduction := c.Int("reduction"); {
			case reduction == reduceMean:
				losses = losses.Sum(losses.AllDims()...).Div(total)
			case reduction == reduceSum:
				losses = losses.Sum(losses.AllDims()...)
			case x.Rank() > 1:
				total = total.Full(0)
			}
			return []hlo.Value{c.Narrowed(losses), c.Narrowed(total)}
		})
		aten.Register(name+"_backward", func(c *aten.Call) hlo.Value {
			grad := c.RealOpMath("grad_output")
			t := targetsOf(c, ranks)
			if c.Int("reduction") == reduceMean {
				grad = grad.Div(c.RealOpMath("total_weight"))
			}
			return t.chosen.Select(t.weights.Mul(grad).Neg().Unsqueeze(t.classDim), 0)
		})
	}

	aten.Register("mse_loss", func(c *aten.Call) hlo.Value {
		x := c.Promote(aten.OnFloats, 0, 1)
		return reducedLoss(c, x[0].Sub(x[1]).Square())
	})
	aten.Register("mse_loss_backward", func(c *aten.Call) hlo.Value {
		grad, x, target := lossOperands(c)
		x = hlo.Broadcast(x, target)[0]
		factor := x.Const(2)
		if c.Int("reduction") == reduceMean {
			factor = c.Rounded(factor.Div(x.Size(x.AllDims()...).Convert(x.DType())))
		}
		return c.Rounded(c.Rounded(x.Sub(target)).Mul(factor)).Mul(grad)
	})

	aten.Register("smooth_l1_loss", func(c *aten.Call) hlo.Value {
		c.EachCall("beta must not be negative", func(a aten.Args) bool { return a.Get("beta").Float >= 0 })
		distance, beta := distanceAndBend(c, "beta")
		return reducedLoss(c, distance.Lt(beta).Select(distance.Square().Mul(0.5).Div(beta), distance.Sub(beta.Mul(0.5))))
	})
	aten.Register("smooth_l1_loss_backward", func(c *aten.Call) hlo.Value {
		grad, x, target := lossOperands(c)
		difference, beta := x.Sub(target), c.Scalar("beta", x.DType())
		return lossGradient(c, grad, difference.Le(beta.Neg()).Select(-1, difference.Ge(beta).Select(1, difference.Div(beta))))
	})
	aten.Register("huber_loss", func(c *aten.Call) hlo.Value {
		c.EachCall("delta must be positive", func(a aten.Args) bool { return a.Get("delta").Float > 0 })
		distance, delta := distanceAndBend(c, "delta")
		return reducedLoss(c, distance.Lt(delta).Select(distance.Square().Mul(0.5), distance.Sub(delta.Mul(0.5)).Mul(delta)))
	})
	aten.Register("huber_loss_backward", func(c *aten.Call) hlo.Value {
		grad, x, target := lossOperands(c)
		delta := aten.Widened(c.Converted("delta", c.NarrowDType))
		return lossGradient(c, grad, c.Rounded(x.Sub(target)).Max(delta.Neg()).Min(delta))
	})

	aten.Register("binary_cross_entropy", func(c *aten.Call) hlo.Value {
		const lowestLog = -100
		x, target := probabilityPairs(c)
		c.Fail(x.Min(target).Ge(0).And(x.Max(target).Le(1)).Not(), fault.Runtime, "all elements of input and target should be between 0 and 1")
		if c.Int("reduction") == reduceNone {
			c.StridesLike(0, "self")
		}
		losses := target.Sub(1).Mul(x.Neg().Log1p().Max(lowestLog)).Sub(target.Mul(x.Log().Max(lowestLog)))
		return reducedLoss(c, elementWeighted(c, losses))
	})
	aten.Register("binary_cross_entropy_backward", func(c *aten.Call) hlo.Value {
		x, target := probabilityPairs(c)
		c.StridesLike(0, "self")
		return lossGradient(c, c.RealOpMath("grad_output"), elementWeighted(c, x.Sub(target).Div(x.Neg().Add(1).Mul(x).Max(1e-12))))
	})
}

// lossOperands returns the first three arguments of a pointwise loss's backward op.
func lossOperands(c *aten.Call) (grad, x, target hlo.Value) {
	operands := c.Promote(aten.OnFloats, 0, 1, 2)
	c.Unfollow()
	return operands[0], operands[1], operands[2]
}

// distanceAndBend returns how far self is from target, and where the loss turns from square to linear.
func distanceAndBend(c *aten.Call, name string) (distance, bend hlo.Value) {
	x := c.Promote(aten.OnFloats, 0, 1)
	return x[0].Sub(x[1]).Abs(), c.Scalar(name, x[0].DType())
}

func probabilityPairs(c *aten.Call) (x, target hlo.Value) {
	x = c.RealOpMath("self")
	return x, c.RealOpMath("target").Reshape(x.Dims()...)
}

func elementWeighted(c *aten.Call, x hlo.Value) hlo.Value {
	if !c.Has("weight") {
		return x
	}
	return x.Mul(c.Tensor("weight").Convert(x.DType()).BroadcastTo(x.Dims()))
}

// reducedLoss applies the reduction argument to pointwise losses.
func reducedLoss(c *aten.Call, losses hlo.Value) hlo.Value {
	switch c.Int("reduction") {
	case reduceNone:
		return losses
	case reduceMean:
		c.Unfollow()
		return losses.Mean(losses.AllDims()...)
	}
	c.Unfollow()
	return losses.Sum(losses.AllDims()...)
}

// lossGradient carries the gradient of a reducedLoss back through the losses' own slopes.
func lossGradient(c *aten.Call, grad, slopes hlo.Value) hlo.Value {
	if c.Int("reduction") == reduceMean {
		grad = grad.Div(slopes.Size(slopes.AllDims()...).Convert(grad.DType()))
	}
	return slopes.Mul(grad)
}

// targets describes class labels. A mask, unlike a gather, fuses with the softmax before it.
type targets struct {
	classDim int
	// chosen has the shape of the scores, and weights that of the labels. Ignored labels are in neither.
	chosen, weights hlo.Value
}

func targetsOf(c *aten.Call, ranks []int) targets {
	dims, target := c.View("self").Sizes, c.Tensor("target")
	c.Require(slices.Contains(ranks, len(dims)), "the scores cannot have %d dimensions", len(dims))
	t := targets{classDim: min(len(dims)-1, 1)}
	if len(dims) == 1 {
		target = target.Reshape()
	}
	c.Require((target.DType() == hlo.Int64 || target.DType() == hlo.Uint8) &&
		slices.Equal(target.Dims(), hlo.Pick(dims, hlo.Others(len(dims), t.classDim))), "the target cannot be %v", target.Type())
	target = target.Convert(hlo.Int64)
	counted := target.Ne(c.Int("ignore_index"))
	classes := c.Iota(hlo.Int32, dims, t.classDim)
	c.Fail(counted.And(target.Lt(0).Or(target.Ge(classes.Size(t.classDim)))), fault.Index, "Target is out of bounds")
	label := counted.Select(target, -1).Convert(hlo.Int32)
	t.chosen, t.weights = classes.Eq(label.Unsqueeze(t.classDim)), counted.Convert(aten.OpMathType(c.NarrowDType))
	if c.Has("weight") {
		weight := c.RealOpMath("weight")
		c.Require(slices.Equal(weight.Dims(), dims[t.classDim:t.classDim+1]), "weight needs one entry for each class")
		t.weights = counted.Select(weight.Gather([]int{0}, label), 0)
	}
	return t
}
