package tpus

import (
	"fmt"
	"slices"
)

// Arrange returns the ranks in the row-major order of a mesh, such that neighbours along its last axes
// are neighbours in the slice. places holds each rank's coordinates, and is all empty off a TPU.
func Arrange(places [][]int, shape []int) ([]int, error) {
	if len(shape) == 0 || slices.Min(shape) < 1 || product(shape) != len(places) {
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
			if position%2 == 1 && !isBoundary(volume(sides, order[slices.Index(order, axis):]), shape) {
				coordinate = sides[axis] - 1 - coordinate
			}
			position = position*sides[axis] + coordinate
		}
		return position
	}
	ranks := upTo(len(places))
	slices.SortStableFunc(ranks, func(a, b int) int { return walked(a) - walked(b) })
	return ranks, nil
}

// isBoundary reports whether some trailing axes of the mesh hold exactly count ranks.
func isBoundary(count int, shape []int) bool {
	return slices.ContainsFunc(upTo(len(shape)), func(axis int) bool { return product(shape[axis:]) == count })
}

// alignedOrder completes an order of the slice's axes, so that most of the mesh's axes are whole ones.
func alignedOrder(chosen, sides, shape []int) (best []int, score int) {
	remaining := slices.DeleteFunc(upTo(len(sides)), func(axis int) bool { return slices.Contains(chosen, axis) })
	if len(remaining) == 0 {
		return chosen, 0
	}
	score = -1
	for _, axis := range remaining {
		order, rest := alignedOrder(append(slices.Clip(chosen), axis), sides, shape)
		if sides[axis] > 1 && isBoundary(volume(sides, remaining), shape) {
			rest++
		}
		if rest > score {
			best, score = order, rest
		}
	}
	return best, score
}

// volume returns the number of places that some axes of the slice span.
func volume(sides, axes []int) int {
	count := 1
	for _, axis := range axes {
		count *= sides[axis]
	}
	return count
}

func product(sides []int) int { return volume(sides, upTo(len(sides))) }

func upTo(count int) []int {
	numbers := make([]int, count)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}
