package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// Scores are [samples, classes], and each loss is a mean over classes.
func init() {
	aten.Register("multi_margin_loss", func(c *aten.Call) hlo.Value {
		excess, _, weights := classMargins(c)
		if c.Float("p") == 2 {
			excess = excess.Square()
		}
		losses := excess.Mul(weights).Mean(1)
		if len(c.View("target").Sizes) == 0 {
			losses = losses.Reshape()
		}
		return reducedLoss(c, losses)
	}).Fixed("p")
	aten.Register("multi_margin_loss_backward", func(c *aten.Call) hlo.Value {
		excess, isTarget, weights := classMargins(c)
		slopes := excess.Gt(0).Convert(excess.DType())
		if c.Float("p") == 2 {
			slopes = excess.Mul(2)
		}
		slopes = slopes.Mul(weights)
		return marginGradient(c, isTarget.Select(slopes.Sum(1).Neg().Unsqueeze(1), slopes))
	}).Fixed("p")

	aten.RegisterN("multilabel_margin_loss_forward", func(c *aten.Call) []hlo.Value {
		excess, uses := labelMargins(c)
		losses := excess.Mul(uses.Unsqueeze(2)).Sum(1).Mean(1)
		if len(c.View("self").Sizes) < 2 {
			losses = losses.Reshape()
		}
		return []hlo.Value{reducedLoss(c, losses), uses.Min(1).Reshape(c.View("target").Sizes...)}
	})
	aten.Register("multilabel_margin_loss_backward", func(c *aten.Call) hlo.Value {
		excess, uses := labelMargins(c)
		slopes := excess.Gt(0).Select(uses.Unsqueeze(2), 0)
		return marginGradient(c, slopes.Sum(1).Sub(slopes.Sum(2)))
	})
}

func marginOperands(c *aten.Call) (scores, target hlo.Value) {
	scores, target = atLeast1D(c.RealOpMath("self")), c.Tensor("target")
	if scores.Rank() == 1 {
		scores = scores.Unsqueeze(0)
	}
	c.Require(scores.Rank() == 2 && scores.Dim(1) > 0 && scores.DType() == c.NarrowDType && target.DType() == hlo.Int64,
		"it cannot take %v and %v", scores.Type(), target.Type())
	return scores, target
}

// classMargins returns by how much each other class comes too close to the target.
func classMargins(c *aten.Call) (excess, isTarget, weights hlo.Value) {
	x, target := marginOperands(c)
	c.Require(target.Rank() <= 1 && (c.Float("p") == 1 || c.Float("p") == 2), "it needs one target for each sample, and p of 1 or 2")
	target = checkedIndex(c, target.Reshape(x.Dim(0), 1), x, 1, fault.Runtime)
	isTarget, weights = x.Iota(1).Eq(target), x.Const(1)
	if c.Has("weight") {
		weight := c.RealOpMath("weight")
		c.Require(weight.Rank() <= 1, "weight must be a vector")
		weights = weight.Reshape(x.Dim(1)).Gather([]int{0}, target)
	}
	excess = c.Scalar("margin", x.DType()).Sub(isTarget.Select(x, 0).Sum(1).Unsqueeze(1)).Add(x)
	return excess.Gt(0).And(isTarget.Not()).Select(excess, 0), isTarget, weights
}

// labelMargins returns, as [samples, class, other], by how much each class that is no target comes
// too close to each that is. uses says how often each class is listed before the first -1.
func labelMargins(c *aten.Call) (excess, uses hlo.Value) {
	x, target := marginOperands(c)
	if len(c.View("self").Sizes) < 2 && target.Rank() < 2 {
		target = atLeast1D(target).Unsqueeze(0)
	}
	c.Require(slices.Equal(target.Dims(), x.Dims()) && max(len(c.View("self").Sizes), 1) == max(len(c.View("target").Sizes), 1),
		"the target does not match the scores")
	c.Fail(target.Lt(-1).Or(target.Ge(x.Size(1))), fault.Runtime, "a target is out of range")
	listed := target.Lt(0).Convert(hlo.Int32).CumSum(1).Eq(0)
	uses = listed.Select(target.Convert(hlo.Int32), -1).Unsqueeze(1).Eq(x.Iota(1).Unsqueeze(2)).Convert(x.DType()).Sum(2)
	excess = x.Neg().Add(1).Unsqueeze(2).Add(x.Unsqueeze(1))
	return excess.Gt(0).And(uses.Gt(0).Unsqueeze(2)).And(uses.Eq(0).Unsqueeze(1)).Select(excess, 0), uses
}

func marginGradient(c *aten.Call, slopes hlo.Value) hlo.Value {
	grad, over := c.RealOpMath("grad_output").Flatten().Unsqueeze(1), []int{1}
	if c.Int("reduction") == reduceMean {
		over = slopes.AllDims()
	}
	return slopes.Mul(grad).Div(slopes.Size(over...).Convert(grad.DType())).Reshape(c.View("self").Sizes...)
}
