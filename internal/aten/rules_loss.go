package aten

import (
	"slices"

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
		ruleN(name+"_forward", func(c *Call) []hlo.Value {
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
		rule(name+"_backward", func(c *Call) hlo.Value {
			grad := c.RealOpMath("grad_output")
			t := targetsOf(c, ranks)
			if c.Int("reduction") == reduceMean {
				grad = grad.Div(c.RealOpMath("total_weight"))
			}
			return t.chosen.Select(t.weights.Mul(grad).Neg().Unsqueeze(t.classDim), 0)
		})
	}

	rule("mse_loss", func(c *Call) hlo.Value {
		x := c.Promote(onFloats, 0, 1)
		return reducedLoss(c, x[0].Sub(x[1]).Square())
	})
	rule("mse_loss_backward", func(c *Call) hlo.Value {
		x := c.Promote(onFloats, 0, 1, 2)
		c.pointwise = nil
		return lossGradient(c, x[0], x[1].Sub(x[2]).Mul(2))
	})
}

// reducedLoss applies the reduction argument to pointwise losses.
func reducedLoss(c *Call, losses hlo.Value) hlo.Value {
	switch c.Int("reduction") {
	case reduceNone:
		return losses
	case reduceMean:
		c.pointwise = nil
		return losses.Mean(losses.AllDims()...)
	}
	c.pointwise = nil
	return losses.Sum(losses.AllDims()...)
}

// lossGradient carries the gradient of a reducedLoss back through the losses' own slopes.
func lossGradient(c *Call, grad, slopes hlo.Value) hlo.Value {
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

func targetsOf(c *Call, ranks []int) targets {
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
	t.chosen, t.weights = classes.Eq(label.Unsqueeze(t.classDim)), counted.Convert(opMath(c.narrow))
	if c.Has("weight") {
		weight := c.RealOpMath("weight")
		c.Require(slices.Equal(weight.Dims(), dims[t.classDim:t.classDim+1]), "weight needs one entry for each class")
		t.weights = counted.Select(weight.Gather([]int{0}, label), 0)
	}
	return t
}
