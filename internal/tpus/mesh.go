package tpus

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/hlo"
)

// Arrange returns the ranks in the row-major order of a mesh, such that neighbours along its last axes
// are neighbours in the slice. places holds each rank's coordinates, and is all empty off a TPU.
func Arrange(places [][]int, shape []int) ([]int, error) {
	if len(shape) == 0 || slices.Min(shape) < 1 || hlo.Product(shape) != len(places) {
		return nil, fmt.Errorf("a mesh of shape %v cannot hold the job's %d ranks", shape, len(places))
	}
	sides := make([]int, len(places[0]))
	for _, place := range places {
		for axis, coordinate := range place {
			sides[axis] = max(sides[axis], coordinate+1)
		}
	}
	order, _ := alignedOrder(nil, sides, shape)
	// Each row of the slice is walked in the opposite direction to the last, so every step is one link.
	walked := func(rank int) (position int) {
		for _, axis := range order {
			coordinate := places[rank][axis]
			if position%2 == 1 && !isBoundary(hlo.Product(hlo.Pick(sides, order[slices.Index(order, axis):])), shape) {
				coordinate = sides[axis] - 1 - coordinate
			}
			position = position*sides[axis] + coordinate
		}
		return position
	}
	ranks := hlo.Range(0, len(places))
	slices.SortStableFunc(ranks, func(a, b int) int { return walked(a) - walked(b) })
	return ranks, nil
}

// isBoundary reports whether some trailing axes of the mesh hold exactly count ranks.
func isBoundary(count int, shape []int) bool {
	return slices.ContainsFunc(hlo.Range(0, len(shape)), func(axis int) bool { return hlo.Product(shape[axis:]) == count })
}

// alignedOrder completes an order of the slice's axes, so that most of the mesh's axes are whole ones.
func alignedOrder(chosen, sides, shape []int) (best []int, score int) {
	remaining := hlo.Others(len(sides), chosen...)
	if len(remaining) == 0 {
		return chosen, 0
	}
	score = -1
	for _, axis := range remaining {
		order, rest := alignedOrder(append(slices.Clip(chosen), axis), sides, shape)
		if sides[axis] > 1 && isBoundary(hlo.Product(hlo.Pick(sides, remaining)), shape) {
			rest++
		}
		if rest > score {
			best, score = order, rest
		}
	}
	return best, score
}
