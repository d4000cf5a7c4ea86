package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// These ops serve linear_cross_entropy. They compute the logits of one block of classes at a time, and again in the
// backward pass, so that the whole logits never exist.
//
// Each class has a mass in each row: its probability in the smoothed target, times its weight. The row's loss is
// the sum over the classes of mass * (logsumexp - logit).
func init() {
	// It returns each row's loss, the divisor of their mean, and three statistics for the backward pass.
	aten.RegisterOwn("torchtpu::linear_losses", func(c *aten.Call) []hlo.Value {
		l := linearLossOf(c)
		zeros := c.Zeros(l.wide, l.input.Dim(0))
		s := l.classes.each([]hlo.Value{zeros.Full(math.Inf(-1)), zeros, zeros, zeros}, func(b block, s []hlo.Value) []hlo.Value {
			logits, masses := l.logitsAndMasses(b)
			top := s[0].Max(logits.Amax(1))
			shift := shiftFor(top)
			total := s[1].Mul(s[0].Sub(shift).Exp()).Add(logits.Sub(shift.Unsqueeze(1)).Exp().Sum(1))
			// A class that is ruled out by a logit of minus infinity costs nothing unless it has mass.
			return []hlo.Value{top, total, s[2].Add(masses.Sum(1)), s[3].Add(masses.Eq(0).Select(0, masses.Mul(logits)).Sum(1))}
		})
		top, total, mass, weighted := s[0], s[1], s[2], s[3]
		// The two large terms are subtracted first, which keeps the small loss of a confident answer.
		losses := mass.Mul(top).Sub(weighted).Add(mass.Mul(total.Log()))
		if !l.counts.Exists() {
			return []hlo.Value{losses, l.input.Size(0).Convert(l.wide), hlo.Stack(0, top, total, mass)}
		}
		c.Fail(l.counts.And(l.target.Lt(0).Or(l.target.Ge(l.weight.Size(0)))), fault.Index, "a target is out of bounds")
		shares := zeros.Full(1)
		if l.classWeights.Exists() {
			shares = l.classWeights.Gather([]int{0}, l.target)
		}
		return []hlo.Value{l.counts.Select(losses, 0), l.counts.Select(shares, 0).Sum(0), hlo.Stack(0, top, total, mass)}
	}).Varying("ignore_index").Heavy()

	// It returns the gradients of the input, the weight and the bias. Those that are not wanted are empty.
	aten.RegisterOwn("torchtpu::linear_losses_backward", func(c *aten.Call) []hlo.Value {
		l, statistics, toLosses, wanted := linearLossOf(c), c.Tensor("statistics").Unsqueeze(2), c.Tensor("grad").Unsqueeze(1), c.Ints("wanted")
		if l.counts.Exists() {
			// The mean of no rows has an infinite gradient.
			toLosses = l.counts.Unsqueeze(1).Select(toLosses, 0)
		}
		top, scale := shiftFor(statistics.At(0, 0)), statistics.At(0, 2).Div(statistics.At(0, 1))
		dtype := l.input.DType()
		sums := []hlo.Value{c.Zeros(l.wide, l.input.Dims()...), l.weight.Full(0), c.Zeros(dtype, l.weight.Dim(0))}
		for i := range sums {
			if wanted[i] == 0 {
				sums[i] = c.Zeros(dtype, 0)
			}
		}
		sums = l.classes.each(sums, func(b block, sums []hlo.Value) []hlo.Value {
			logits, masses := l.logitsAndMasses(b)
			toLogits := logits.Sub(top).Exp().Mul(scale).Sub(masses).Mul(toLosses)
			if wanted[0] != 0 {
				sums[0] = sums[0].Add(toLogits.Convert(dtype).MatMul(b.of(l.weight, 0)))
			}
			if wanted[1] != 0 {
				part := toLogits.Convert(dtype).Dot(l.input, hlo.Contraction{Left: []int{0}, Right: []int{0}})
				sums[1] = b.stored(sums[1], 0, part.Convert(dtype))
			}
			if wanted[2] != 0 {
				sums[2] = b.stored(sums[2], 0, toLogits.Sum(0).Convert(dtype))
			}
			return sums
		})
		return []hlo.Value{sums[0].Convert(dtype), sums[1], sums[2]}
	}).Varying("ignore_index").Heavy()
}

const (
	logitsInBlock = 1 << 20
	// With fewer classes, adding to the input's gradient for each block would take longer than the matmuls.
	leastClassesInBlock = 512
)

type linearLoss struct {
	input, weight, bias, target, classWeights, smoothing hlo.Value
	// counts is false for the rows that are ignored. It is absent if the target holds probabilities.
	counts  hlo.Value
	classes blocks
	wide    hlo.DType
}

func linearLossOf(c *aten.Call) linearLoss {
	l := linearLoss{input: c.Tensor("input"), weight: c.Tensor("weight"), bias: c.Optional("bias"), target: c.Tensor("target")}
	l.wide = aten.OpMathType(l.input.DType())
	l.smoothing = c.Scalar("smoothing", l.wide)
	if c.Has("class_weights") {
		l.classWeights = c.Converted("class_weights", l.wide)
	}
	if l.target.Rank() == 1 {
		l.counts = l.target.Ne(c.Scalar("ignore_index", hlo.Int64))
	}
	// The length is a power of two, so that few batch sizes differ in it. It always leaves at least two blocks.
	length := leastClassesInBlock
	for 2*length*l.input.Dim(0) <= logitsInBlock && 2*length < l.weight.Dim(0) {
		length *= 2
	}
	for length > 1 && 2*length > l.weight.Dim(0) {
		length /= 2
	}
	l.classes = blocksOf(l.weight, 0, length)
	return l
}

// logitsAndMasses returns two arrays of [rows, classes]. The classes that the block does not own have no part in either.
func (l linearLoss) logitsAndMasses(b block) (logits, masses hlo.Value) {
	logits = l.input.Dot(b.of(l.weight, 0), hlo.Contraction{Left: []int{1}, Right: []int{1}})
	if l.bias.Exists() {
		logits = logits.Add(b.of(l.bias, 0).Convert(l.wide))
	}
	if l.counts.Exists() {
		masses = l.target.Convert(hlo.Int32).Unsqueeze(1).Eq(b.positions()).Convert(l.wide)
	} else {
		masses = b.of(l.target, 1).Convert(l.wide)
	}
	masses = masses.Mul(l.smoothing.Neg().Add(1)).Add(l.smoothing.Div(b.total.Convert(l.wide)))
	if l.classWeights.Exists() {
		masses = masses.Mul(b.of(l.classWeights, 0))
	}
	return b.owns().Select(logits, math.Inf(-1)), b.owns().Select(masses, 0)
}
