package hlo_test

import (
	"slices"
	"strings"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

func gram(x hlo.Value) hlo.Value { return x.MoveDim(1, 2).MatMul(x).Add(x.Mean(1).Unsqueeze(1)) }

func gramComposite(x hlo.Value) hlo.Value {
	attributes := hlo.Attributes{hlo.IntAttribute("dim", 1)}
	return hlo.Composite("gram", attributes, []hlo.Value{x}, func(x []hlo.Value) []hlo.Value { return []hlo.Value{gram(x[0])} })[0]
}

func gramCall(x hlo.Value) hlo.Value {
	return x.Builder().Call("gram", withLength(x.Dim(1), gram), x)[0]
}

func composites(f *hlo.Func) (names []string) {
	for in := range f.Walk() {
		if in.IsComposite() {
			names = append(names, in.Name())
		}
	}
	return names
}

func TestACompositeAndACallComputeTheirBodiesEvenWhenPadded(t *testing.T) {
	x := bt.Random(1, 2, 9, 4)
	want := bt.Compile(t, withLength(9, gram))(bt.Bytes(x.Values))[0]
	for _, build := range []func(hlo.Value) hlo.Value{gramComposite, gramCall} {
		bt.Must(t, withLength(9, build).Verify())
		bt.RequireClose(t, bt.Compile(t, withLength(9, build))(bt.Bytes(x.Values))[0], want)
		bt.RequireClose(t, bt.CompilePadded(t, withLength(13, build), withLength(6, build))(withLength(9, build), x)[0], want)
	}
}

func TestCompositesSurvivePaddingAndEndWithInlining(t *testing.T) {
	buckets, _ := bt.Buckets(withLength(5, gramComposite), withLength(6, gramComposite))
	padded, _ := hlo.Pad(withLength(5, gramComposite), buckets)
	if names := composites(padded.Func); !slices.Equal(names, []string{"gram", hlo.MatMulName}) {
		t.Errorf("the padded function holds %v", names)
	}
	for in := range padded.Func.Walk() {
		if in.Name() == "gram" && (in.Attributes().Int("dim") != 1 || !in.Attributes().Bool(hlo.PaddedAttribute)) {
			t.Errorf("the attributes are %v", in.Attributes())
		}
	}
	if names := composites(padded.Func.Inlined()); names != nil {
		t.Errorf("%v were not inlined", names)
	}
}

func TestAModuleHoldsEachFunctionOnce(t *testing.T) {
	text, err := withLength(4, func(x hlo.Value) hlo.Value {
		return gramCall(gramCall(x)).Add(gramCall(x.Narrow(1, 0, 3)))
	}).Module(nil)
	if err != nil || strings.Count(text, "func.func private") != 2 || strings.Count(text, "func.call") != 3 {
		t.Errorf("got %v and\n%s", err, text)
	}
}

func TestVerifyFindsARewriteThatBreaksAnInstruction(t *testing.T) {
	for _, name := range []string{"stablehlo.add", "stablehlo.transpose", hlo.MatMulName} {
		broken := withLength(5, gram).Rewritten(func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
			if in.Name() != name {
				return nil
			}
			operands[0] = operands[0].Convert(hlo.Float64)
			return []hlo.Value{in.Repeat(hlo.Float32, operands...)}
		})
		if err := broken.Verify(); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("a broken %s gave %v", name, err)
		}
	}
}
