package aten

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// ChannelsLast returns the memory order of torch.channels_last, or of its 3-D form.
func ChannelsLast(rank int) []int { return slices.Concat([]int{0}, hlo.Range(2, rank), []int{1}) }

// SuggestsChannelsLast is PyTorch's suggest_memory_format, in which ambiguous strides are contiguous.
func SuggestsChannelsLast(v *tensor.View) bool {
	rank := len(v.Sizes)
	if rank != 4 && rank != 5 || v.Strides[1] == 0 {
		return false
	}
	least := 0
	for _, d := range slices.Backward(ChannelsLast(rank)) {
		if v.Sizes[d] == 0 || v.Strides[d] < least || d == 0 && least == v.Strides[1] {
			return false
		}
		least = v.Strides[d] * v.Sizes[d]
	}
	return true
}

// LayOut gives a result the strides that a function derives from its sizes.
func (c *Call) LayOut(result int, strides func(sizes []int) []int) { c.strides[result] = strides }

// Order lays a result out with its dimensions in the given order, outermost first. The default is row-major.
func (c *Call) Order(result int, order []int) {
	c.strides[result] = func(sizes []int) []int { return tensor.DenseStrides(sizes, order) }
}

// FormatLike makes a result channels-last if any of the named tensors is.
func (c *Call) FormatLike(result int, names ...string) {
	for _, name := range names {
		if v := c.View(name); SuggestsChannelsLast(v) {
			c.Order(result, ChannelsLast(len(v.Sizes)))
		}
	}
}

// StridesLike lays a result out as torch.empty_like would, given a tensor of its size.
func (c *Call) StridesLike(result int, name string) {
	v := c.View(name)
	c.strides[result] = func([]int) []int { return StridesLike(v) }
}

// StridesLike returns the strides of torch.empty_like(v).
func StridesLike(v *tensor.View) []int {
	if v.IsDense() {
		return slices.Clone(v.Strides)
	}
	return tensor.DenseStrides(v.Sizes, iterationOrder(v.Sizes, []*tensor.View{v}))
}

// PointwiseStrides returns the strides that TensorIterator gives its result.
func PointwiseStrides(sizes []int, operands []*tensor.View) []int {
	all := func(test func(*tensor.View) bool) bool {
		return !slices.ContainsFunc(operands, func(v *tensor.View) bool { return !slices.Equal(v.Sizes, sizes) || !test(v) })
	}
	switch {
	case all((*tensor.View).IsContiguous):
		return tensor.ContiguousStrides(sizes)
	case len(sizes) == 4 && all(func(v *tensor.View) bool { return v.IsDenseIn(ChannelsLast(4)) }):
		return tensor.DenseStrides(sizes, ChannelsLast(4))
	case all(func(v *tensor.View) bool { return v.IsDense() && slices.Equal(v.Strides, operands[0].Strides) }):
		return operands[0].Strides
	}
	return tensor.DenseStrides(sizes, iterationOrder(sizes, operands))
}

// iterationOrder sorts dimensions, outermost first, by the first operand whose strides tell them apart.
func iterationOrder(sizes []int, operands []*tensor.View) []int {
	stride := func(v *tensor.View, d int) int {
		own := d - (len(sizes) - len(v.Sizes))
		if own < 0 || v.Sizes[own] != sizes[d] {
			return 0
		}
		return v.Strides[own]
	}
	// outside is positive if a lies outside b, negative if inside, and zero if no operand says.
	outside := func(a, b int) int {
		for _, v := range operands {
			switch first, second := stride(v, a), stride(v, b); {
			case first == 0 || second == 0:
			case first != second:
				return first - second
			case sizes[a] > sizes[b]:
				return 1
			}
		}
		return 0
	}
	// The relation is no total order, so only this insertion sort gives PyTorch's answer.
	order := hlo.Range(0, len(sizes))
	for next := len(order) - 2; next >= 0; next-- {
		at := next
		for inner := next + 1; inner < len(order); inner++ {
			if verdict := outside(order[inner], order[at]); verdict > 0 {
				order[inner], order[at], at = order[at], order[inner], inner
			} else if verdict < 0 {
				break
			}
		}
	}
	return order
}
