package hlo_test

import (
	"strings"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// The CPU plugin has no kernel for a ragged dot, but finds that out last of all. By then XLA's verifier has held the
// instruction's dimension numbers against the shapes of its operands and its result.
func TestXLAVerifiesARaggedDot(t *testing.T) {
	for name, c := range map[string]struct {
		right []int
		build func(x, y, offsets hlo.Value) hlo.Value
	}{
		"matmul":     {[]int{3, 4, 5}, func(x, y, offsets hlo.Value) hlo.Value { return x.GroupedMatMul(y, offsets, 1) }},
		"transposed": {[]int{3, 5, 4}, func(x, y, offsets hlo.Value) hlo.Value { return x.GroupedMatMul(y, offsets, 2) }},
		"sums":       {[]int{21, 5}, hlo.Value.GroupedSums},
	} {
		t.Run(name, func(t *testing.T) {
			var b hlo.Builder
			x, y := b.Parameter(hlo.Type{DType: hlo.Float32, Dims: []int{21, 4}}), b.Parameter(hlo.Type{DType: hlo.Float32, Dims: c.right})
			f := b.Finish(c.build(x, y, b.Parameter(hlo.Type{DType: hlo.Int32, Dims: []int{3}})))
			text, err := f.Rewritten(func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
				return []hlo.Value{in.RaggedDot(operands[0], operands[1], operands[2])}
			}).Module(nil)
			bt.Must(t, err)
			isVerified := func(text string) bool {
				_, err := bt.Client(t).Compile(text, 1, pjrt.CompileOptions{})
				return err == nil || strings.Contains(err.Error(), "not supported by XLA:CPU")
			}
			if !isVerified(text) {
				t.Errorf("XLA refused\n%s", text)
			}
			if isVerified(strings.ReplaceAll(text, "21x4x", "21x7x")) {
				t.Error("XLA took operands that do not fit")
			}
		})
	}
}
