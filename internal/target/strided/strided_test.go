package strided

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// offsets lists where each element of a view lies, in row-major order.
func offsets(s View) []int {
	all := []int{0}
	for d, size := range s.Sizes {
		var next []int
		for _, offset := range all {
			for i := range size {
				next = append(next, offset+i*s.Strides[d])
			}
		}
		all = next
	}
	return all
}

func TestAReshapedViewHasTheSameElementsInOrder(t *testing.T) {
	shapes := [][]int{{24}, {2, 12}, {4, 1, 6}, {3, 8}, {2, 3, 4}, {1, 6, 2, 2}, {2, 2, 3, 2, 1}}
	random, viewed := rand.New(rand.NewPCG(1, 2)), 0
	for range 2000 {
		sizes := shapes[random.IntN(len(shapes))]
		s := View{Sizes: sizes, Strides: RowMajor(sizes)}.Permuted(random.Perm(len(sizes)))
		s.Strides[0] *= random.IntN(3)
		if view, ok := s.Reshaped(shapes[random.IntN(len(shapes))]); ok {
			viewed++
			if !slices.Equal(offsets(view), offsets(s)) {
				t.Fatalf("%v with strides %v became %v with %v", s.Sizes, s.Strides, view.Sizes, view.Strides)
			}
		}
	}
	if viewed < 200 {
		t.Errorf("only %d reshapes were views", viewed)
	}
}
