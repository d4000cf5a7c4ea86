package segment

import (
	"fmt"
	"testing"
)

func onDevice(id int, takes ...int) Node {
	return Node{ID: id, Takes: takes, Device: "tpu:0", IsPure: true}
}

func TestWhatEndsASegment(t *testing.T) {
	write := Node{ID: 1, Takes: []int{0}, Device: "tpu:0", Writes: true}
	for name, c := range map[string]struct {
		first, second Node
		want          string
	}{
		"another node of the device": {onDevice(1, 0), onDevice(2, 1), "[[1 2 3]]"},
		"another device":             {onDevice(1, 0), Node{ID: 2, Device: "tpu:1"}, "[[1] [2] [3]]"},
		"independent Python":         {onDevice(1, 0), Node{ID: 2, Takes: []int{0}, IsPure: true}, "[[2] [1 3]]"},
		"Python that takes a result": {onDevice(1, 0), Node{ID: 2, Takes: []int{1}, IsPure: true}, "[[1] [2] [3]]"},
		"Python with an effect":      {onDevice(1, 0), Node{ID: 2}, "[[1] [2] [3]]"},
		"Python after a write":       {write, Node{ID: 2, IsPure: true}, "[[1] [2] [3]]"},
		"an item that Python holds":  {Node{ID: 1}, Node{ID: 2, Takes: []int{1}, Device: "tpu:0", Picks: true}, "[[1] [2] [3]]"},
	} {
		var got [][]int
		for _, part := range Group([]Node{c.first, c.second, onDevice(3, 2)}, []int{3}) {
			got = append(got, part.Nodes)
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%s gave %v", name, got)
		}
	}
}

func TestAViewIsTakenAgainFromItsBase(t *testing.T) {
	view, write := onDevice(4, 3), onDevice(5, 0, 4)
	view.IsView, write.Writes = true, true
	p := Group([]Node{onDevice(2, 1, 0, 1), onDevice(3, 2), view, write}, []int{4, 5})[0]
	if got := fmt.Sprint(p.Inputs, p.Written, p.Needed, p.Outputs, p.Aliases); got != "[1] [0] [4 5] [3] [4 5]" {
		t.Errorf("got %s", got)
	}
}
