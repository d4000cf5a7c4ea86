package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// A path moves through states that alternate between the blank and the target's labels.
// Arrays are [batch, time, state].
func init() {
	aten.RegisterN("_ctc_loss", func(c *aten.Call) []hlo.Value {
		a := alignmentOf(c)
		forward := pathSums(a.emissions(a.frames(), a.labels), a.labels)
		ends := forward.Gather([]int{0, 1}, a.frameCounts.Iota(0), a.frameCounts)
		ends = ends.Iota(1).Ge(a.lastState.Sub(1)).And(ends.Iota(1).Le(a.lastState)).Select(ends, math.Inf(-1))
		return []hlo.Value{logTotal(ends, 1).Neg(), forward.Narrow(1, 1, a.scores.Dim(1))}
	}).Measuring(alignmentLengths)

	aten.Register("_ctc_loss_backward", func(c *aten.Call) hlo.Value {
		a := alignmentOf(c)
		frames := a.frames()
		batch, states := frames.Iota(0), frames.Iota(2)
		// Paths from the end are paths from the start of each sequence reversed.
		framesBack, statesBack := a.frameCounts.Unsqueeze(1, 2).Sub(1).Sub(frames), a.lastState.Unsqueeze(2).Sub(states)
		labelsBack := a.labels.Gather([]int{0, 1}, a.labels.Iota(0), a.lastState.Sub(a.labels.Iota(1)))
		backward := pathSums(a.emissions(framesBack, labelsBack), labelsBack).Gather([]int{0, 1, 2}, batch, framesBack.Add(1), statesBack)

		loss, emissions := c.RealOpMath("neg_log_likelihood").Unsqueeze(1, 2), a.emissions(frames, a.labels)
		visits := c.RealOpMath("log_alpha").Add(backward).Add(loss).Sub(emissions).Exp()
		visits = emissions.Eq(math.Inf(-1)).Select(0, visits)
		classes := c.Iota(hlo.Int32, a.scores.Dims()[2:], 0)
		shares := visits.MatMul(a.labels.Unsqueeze(2).Eq(classes).Convert(visits.DType()))
		// The CPU divides each share by its probability, so an impossible class has no gradient.
		slopes := a.scores.Eq(math.Inf(-1)).Select(math.NaN(), a.scores.Exp().Sub(shares))
		counted := slopes.Iota(1).Lt(a.frameCounts.Unsqueeze(1, 2))
		if c.Bool("zero_infinity") {
			counted = counted.And(loss.Ne(math.Inf(1)))
		}
		return counted.Select(slopes.Mul(c.RealOpMath("grad").Unsqueeze(1, 2)), 0).MoveDim(0, 1)
	}).Measuring(alignmentLengths)
}

// alignmentLengths reads lengths that came as tensors, since the longest target sets a size.
func alignmentLengths(c *aten.Call) hlo.Value {
	if !c.IsTensor("input_lengths") {
		return hlo.Value{}
	}
	frames, labels := c.Tensor("input_lengths"), c.Tensor("target_lengths")
	c.Require(frames.DType().IsInteger() && labels.DType().IsInteger(), "lengths must be integers")
	return hlo.Stack(0, frames.Flatten().Convert(hlo.Int64), labels.Flatten().Convert(hlo.Int64)).Flatten()
}

type alignment struct {
	// scores is [batch, time, class], labels [batch, state], frameCounts [batch] and lastState [batch, 1].
	scores, labels, frameCounts, lastState hlo.Value
}

func alignmentOf(c *aten.Call) alignment {
	scores, targets, blank := c.RealOpMath("log_probs"), c.Tensor("targets"), c.Int("blank")
	c.Require(scores.Rank() == 3 && !scores.IsEmpty() && scores.DType() == c.NarrowDType && blank >= 0 && blank < scores.Dim(2),
		"log_probs cannot be %v", scores.Type())
	batch, frameCounts, labelCounts := scores.Dim(1), c.Ints("input_lengths"), c.Ints("target_lengths")
	if lengths := c.Measured(); c.IsTensor("input_lengths") {
		frameCounts, labelCounts = lengths[:len(lengths)/2], lengths[len(lengths)/2:]
	}
	c.Require(len(frameCounts) == batch && len(labelCounts) == batch && min(slices.Min(frameCounts), slices.Min(labelCounts)) >= 0 &&
		slices.Max(frameCounts) <= scores.Dim(0), "the lengths do not fit log_probs")
	longest, total := slices.Max(labelCounts), 0
	for _, count := range labelCounts {
		total += count
	}
	counts := runTimeInts(c, labelCounts).Unsqueeze(1)
	a := alignment{scores: scores.MoveDim(0, 1), frameCounts: runTimeInts(c, frameCounts), lastState: counts.Mul(2)}

	states := c.Iota(hlo.Int32, []int{batch, 2*longest + 1}, 1)
	if targets.Rank() == 1 {
		c.Require(targets.Dim(0) == total, "the lengths do not add up to the targets")
		targets = targets.Gather([]int{0}, counts.CumSum(0).Sub(counts).Add(states.Div(2)))
	} else {
		c.Require(targets.Rank() == 2 && targets.Dim(0) == batch && targets.Dim(1) >= longest, "the lengths do not fit the targets")
		targets = targets.Gather([]int{0, 1}, states.Iota(0), states.Div(2))
	}
	a.labels = checkedIndex(c, states.Rem(2).Eq(1).And(states.Lt(a.lastState)).Select(targets, blank), scores, 2, fault.Runtime)
	return a
}

// runTimeInts returns an Int32 vector that is no constant, so that other values need no new program.
func runTimeInts(c *aten.Call, values []int) hlo.Value {
	scalars := make([]hlo.Value, len(values))
	for i, value := range values {
		scalars[i] = c.Derive(hlo.Int32, func(aten.Args) aten.Arg { return aten.IntArg(value) })
	}
	return hlo.Stack(0, scalars...)
}

func (a alignment) frames() hlo.Value {
	return a.scores.Builder().Iota(hlo.Int32, hlo.With(a.scores.Dims(), 2, a.labels.Dim(1)), 1)
}

// emissions returns the score of each state's label at the given frames. States past the last have none.
func (a alignment) emissions(frames, labels hlo.Value) hlo.Value {
	scores := a.scores.Gather([]int{0, 1, 2}, frames.Iota(0), frames, labels.Unsqueeze(1))
	return scores.Iota(2).Le(a.lastState.Unsqueeze(2)).Select(scores, math.Inf(-1))
}

// logTotal returns the logarithm of the sum of probabilities, given their logarithms.
func logTotal(x hlo.Value, dim int) hlo.Value {
	top := x.Amax(dim)
	top = top.IsFinite().Select(top, 0)
	return x.Sub(top.Unsqueeze(dim)).Exp().Sum(dim).Log().Add(top)
}

// pathSums returns the log probability of being in each state after each number of frames, from none to all.
func pathSums(emissions, labels hlo.Value) hlo.Value {
	b, impossible := emissions.Builder(), math.Inf(-1)
	earlier := func(x hlo.Value, by int, fill hlo.Operand) hlo.Value {
		return x.Pad(fill, []int{0, 0, by}, []int{0, 0, -by}, nil)
	}
	labels = labels.Unsqueeze(1)
	start := labels.Iota(2).Eq(0).Select(0, emissions.Const(impossible))
	// A path may skip the blank between labels that differ.
	skips := labels.Ne(earlier(labels, 2, 0))
	// The sums overwrite the emissions, frame by frame.
	state := []hlo.Value{b.Int(hlo.Int32, 0), start, emissions, skips}
	state = hlo.While(state, func(s []hlo.Value) hlo.Value { return s[0].Lt(s[2].Size(1).Convert(hlo.Int32)) }, func(s []hlo.Value) []hlo.Value {
		frame, sums, table, skips := s[0], s[1], s[2], s[3]
		arrivals := hlo.Stack(0, sums, earlier(sums, 1, impossible), skips.Select(earlier(sums, 2, impossible), impossible))
		sums = logTotal(arrivals, 0).Add(table.DynamicNarrow(1, frame, 1))
		return []hlo.Value{frame.Add(1), sums, table.UpdateAlong(1, sums, frame), skips}
	})
	return hlo.Concat(1, start, state[2])
}
