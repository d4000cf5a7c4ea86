package hlo

import "slices"

// Product multiplies sizes.
func Product(sizes []int) int {
	product := 1
	for _, size := range sizes {
		product *= size
	}
	return product
}

// Range returns from, from+1, ... up to but excluding to.
func Range(from, to int) []int {
	var items []int
	for i := from; i < to; i++ {
		items = append(items, i)
	}
	return items
}

// Others returns, in order, the dimensions below rank that are not in dims.
func Others(rank int, dims ...int) []int {
	return slices.DeleteFunc(Range(0, rank), func(d int) bool { return slices.Contains(dims, d) })
}

// Pick returns items[i] for each i in positions.
func Pick[T any](items []T, positions []int) []T {
	picked := make([]T, len(positions))
	for i, position := range positions {
		picked[i] = items[position]
	}
	return picked
}

// With returns a copy of items in which one position holds value.
func With(items []int, position, value int) []int {
	changed := slices.Clone(items)
	changed[position] = value
	return changed
}

// Repeat returns count copies of value.
func Repeat(value, count int) []int { return slices.Repeat([]int{value}, count) }

// Inverse returns the permutation that undoes the given one.
func Inverse(permutation []int) []int {
	inverse := make([]int, len(permutation))
	for i, d := range permutation {
		inverse[d] = i
	}
	return inverse
}
