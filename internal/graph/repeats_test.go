package graph

import "testing"

func TestACutIsRecognisedOnlyIfItIsTheSame(t *testing.T) {
	var b KernelBuilder
	minus := b.Kernel(b.Input(Operand, vector).Sub(b.Input(Operand, vector)))
	r := newRecorder()
	x, y := newVariable(r, vector), newVariable(r, vector)
	cut := func(kernel *Kernel, other *variable) *Program {
		x.apply(kernel, 0)
		x.set(&r.Record(minus, []*Value{x.value, other.value}, nil)[0])
		return r.flushed().Exact
	}
	first := cut(plus(1), y)
	if cut(plus(1), y).dataflow != first.dataflow {
		t.Error("an equal cut was built again")
	}
	// These have the same hint as the first: one has other wiring, and one another constant.
	for name, near := range map[string]func() *Program{
		"wiring": func() *Program { return cut(plus(1), x) }, "constant": func() *Program { return cut(plus(2), y) },
	} {
		if cut(plus(1), y).Digest() != first.Digest() || near().Digest() == first.Digest() {
			t.Errorf("a cut was confused with one that has another %s", name)
		}
	}
}

func TestVerifyingFindsARecognisedCutWithAnotherDigest(t *testing.T) {
	x := newVariable(newRecorder(), vector)
	x.Verifies = true
	x.apply(plus(1), 0)
	x.flushed().Exact.digest[0]++
	x.apply(plus(1), 0)
	if x.flushed().Failure == nil {
		t.Error("the launch has no failure")
	}
}
