package program

import (
	"reflect"
	"slices"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

var vector = hlo.Type{DType: hlo.Float32, Dims: []int{4}}

// difference is a kernel that subtracts its operands, and adds a constant and a run-time number.
func difference(constant int) *kernel.Kernel {
	var b kernel.Builder
	x := b.Input(kernel.Operand, vector).Sub(b.Input(kernel.Operand, vector))
	return b.Kernel(x.Add(constant).Add(b.Input(kernel.Number, hlo.Type{DType: hlo.Float32})))
}

// twoCalls applies a kernel to two inputs, and again to that result and one of the inputs.
func twoCalls(k *kernel.Kernel, input ID, first, second uint64) (*Graph, *Part) {
	g := &Graph{Types: []hlo.Type{vector, vector}}
	g.Add(Call{Kernel: k, Numbers: []uint64{first}, Scope: "layer"}, []ID{0, 1})
	g.Add(Call{Kernel: k, Numbers: []uint64{second}}, []ID{2, input})
	return g, &Part{Nodes: []int{0, 1}, Outputs: []ID{3}}
}

func made(m *Maker, k *kernel.Kernel, input ID, first, second uint64) (*Program, error) {
	g, part := twoCalls(k, input, first, second)
	err := m.Make(g, part)
	return part.Program, err
}

func TestAProgramIsRecognisedOnlyIfItIsTheSameButForItsNumbers(t *testing.T) {
	var m Maker
	first, _ := made(&m, difference(1), 1, 1, 2)
	if again, _ := made(&m, difference(1), 1, 3, 3); again.dataflow != first.dataflow || !slices.Equal(again.Key(), first.Key()) {
		t.Error("an equal program was built again")
	}
	otherWiring, _ := made(&m, difference(1), 0, 1, 2)
	otherConstant, _ := made(&m, difference(2), 1, 1, 2)
	if otherWiring.Digest() == first.Digest() || otherConstant.Digest() == first.Digest() {
		t.Error("a program was confused with a near copy")
	}
}

func TestVerifyingFindsARecognisedProgramWithAnotherDigest(t *testing.T) {
	m := Maker{Verifies: true}
	p, _ := made(&m, difference(1), 1, 1, 2)
	p.digest[0]++
	if _, err := made(&m, difference(1), 1, 1, 2); err == nil {
		t.Error("there is no error")
	}
}

func TestAProgramAndItsNumbersGiveTheGraphBack(t *testing.T) {
	g, part := twoCalls(difference(1), 1, 3, 3)
	_ = new(Maker).Make(g, part)
	numbers := g.Numbers(part.Nodes, nil)
	if !slices.Equal(numbers, []byte{3, 0, 0, 0, 3, 0, 0, 0}) {
		t.Errorf("equal numbers were packed as %v", numbers)
	}
	if again, outputs := part.Program.Graph(numbers); !reflect.DeepEqual(&again, g) || !slices.Equal(outputs, part.Outputs) {
		t.Errorf("got %+v, with the outputs %v", again, outputs)
	}
}

func TestLinksShareAKernelThatTakesOnlyTheNumbersInWhichTheyDiffer(t *testing.T) {
	for second, want := range map[uint64]int{5: 0, 6: 1} {
		g, _ := twoCalls(difference(1), 1, 5, second)
		g.Nodes[0].Scope = ""
		parts := []Part{{Nodes: []int{0}, Outputs: []ID{2}}, {Nodes: []int{1}, Outputs: []ID{3}}}
		for i := range parts {
			_ = new(Maker).Make(g, &parts[i])
		}
		c := Fusion{Name: "graph"}.Link(g, parts, []ID{0, 1}, []ID{3})
		if c.Nodes[0].Kernel != c.Nodes[1].Kernel || len(c.Nodes[1].Numbers) != want || !slices.Equal(c.Nodes[1].Operands, []ID{2, 1}) {
			t.Errorf("with the numbers 5 and %d, the links are %+v", second, c.Nodes)
		}
	}
}

func TestTheRolesOfParametersArePartOfTheKey(t *testing.T) {
	keyOf := func(left, right kernel.Role) []byte {
		var b kernel.Builder
		return Of(b.Kernel(b.Input(left, hlo.Type{DType: hlo.Float32}).Sub(b.Input(right, hlo.Type{DType: hlo.Float32})))).Key()
	}
	first := keyOf(kernel.Operand, kernel.Number)
	if !slices.Equal(first, keyOf(kernel.Operand, kernel.Number)) || slices.Equal(first, keyOf(kernel.Number, kernel.Operand)) {
		t.Error("the key does not follow the roles")
	}
}
