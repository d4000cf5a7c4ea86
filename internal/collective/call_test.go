package collective

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// vectors returns the types of vectors with the given sizes.
func vectors(dtype hlo.DType, sizes ...int) (types []hlo.Type) {
	for _, size := range sizes {
		types = append(types, hlo.Type{DType: dtype, Dims: []int{size}})
	}
	return types
}

func floats(sizes ...int) []hlo.Type { return vectors(hlo.Float32, sizes...) }

// tensors holds the values of one side of one rank's call.
type tensors [][]float32

func (side tensors) types() (types []hlo.Type) {
	for _, values := range side {
		types = append(types, floats(len(values))...)
	}
	return types
}

// withElements leaves out the empty tensors, which no kernel takes or gives.
func (side tensors) withElements() (kept tensors) {
	for _, values := range side {
		if len(values) > 0 {
			kept = append(kept, values)
		}
	}
	return kept
}

// through runs a kernel on the CPU plugin. With no kernel, the values pass unchanged.
func (side tensors) through(t *testing.T, kernel *kernel.Kernel) (results tensors) {
	if kernel == nil {
		return side
	}
	var args [][]byte
	for _, values := range side {
		args = append(args, backendtest.Bytes(values))
	}
	for _, result := range backendtest.Compile(t, kernel.Func)(args...) {
		results = append(results, result.Values)
	}
	return results
}

func TestEachCallMovesTheRightElements(t *testing.T) {
	type sides = [ranks]tensors
	pairs, triples := sides{{{1, 2}}, {{3, 4}}, {{5, 9}}}, sides{{{1, 2, 3}}, {{4, 5, 6}}, {{7, 8, 9}}}
	everywhere := func(side ...[]float32) sides { return sides{side, side, side} }
	for name, test := range map[string]struct {
		call            Call
		inputs, outputs sides
	}{
		"sum":                    {Call{Name: "all_reduce"}, pairs, everywhere([]float32{9, 15})},
		"average":                {Call{Name: "all_reduce", Reduction: Average}, pairs, everywhere([]float32{3, 5})},
		"product":                {Call{Name: "all_reduce", Reduction: Product}, pairs, everywhere([]float32{15, 72})},
		"barrier":                {Call{Name: "barrier"}, everywhere([]float32{0}), everywhere([]float32{0})},
		"reduce":                 {Call{Name: "reduce", Peer: 1}, pairs, sides{1: {{9, 15}}}},
		"broadcast":              {Call{Name: "broadcast", Peer: 2}, pairs, everywhere([]float32{5, 9})},
		"all_gather into one":    {Call{Name: "all_gather"}, pairs, everywhere([]float32{1, 2, 3, 4, 5, 9})},
		"uneven all_gather":      {Call{Name: "all_gather"}, sides{{{1, 2}}, {{}}, {{3}}}, everywhere([]float32{1, 2}, nil, []float32{3})},
		"gather":                 {Call{Name: "gather", Peer: 2}, pairs, sides{2: {{1, 2}, {3, 4}, {5, 9}}}},
		"reduce_scatter":         {Call{Name: "reduce_scatter"}, triples, sides{{{12}}, {{15}}, {{18}}}},
		"reduce_scatter, by max": {Call{Name: "reduce_scatter", Reduction: Max}, triples, sides{{{7}}, {{8}}, {{9}}}},
		"all_to_all":             {Call{Name: "all_to_all"}, triples, sides{{{1, 4, 7}}, {{2, 5, 8}}, {{3, 6, 9}}}},
		"uneven all_to_all": {
			Call{Name: "all_to_all", Width: 2},
			sides{{{1}, {2, 3}, {}}, {{4}, {5}, {6}}, {{}, {7}, {8}}},
			sides{{{1}, {4}, {}}, {{2, 3}, {5}, {7}}, {{}, {6}, {8}}},
		},
		"scatter": {Call{Name: "scatter", Peer: 1}, sides{1: {{1, 2}, {3, 4}, {5, 6}}}, sides{{{1, 2}}, {{3, 4}}, {{5, 6}}}},
	} {
		t.Run(name, func(t *testing.T) {
			var lowered [ranks]Lowered
			var sent, received [ranks][]byte
			for rank, group := range onHost(t) {
				call := test.call
				call.Inputs, call.Outputs = test.inputs[rank].types(), test.outputs[rank].types()
				l := group.Lower(&call)
				lowered[rank], received[rank] = l, make([]byte, l.Exchange.Outputs[0].Bytes())
				sent[rank] = backendtest.Bytes(test.inputs[rank].withElements().through(t, l.Pack)[0])
				if !l.Exchange.Equal(lowered[0].Exchange) {
					t.Fatalf("rank %d has another exchange than rank 0", rank)
				}
			}
			backendtest.Must(t, errors.Join(onEachRank(func(rank int) error {
				return lowered[rank].Exchange.Collective.Run(sent[rank], received[rank])
			})...))
			for rank, want := range test.outputs {
				if want == nil {
					continue
				}
				got := tensors{backendtest.Floats(received[rank])}.through(t, lowered[rank].Unpack)
				if !reflect.DeepEqual(got, want.withElements()) {
					t.Errorf("rank %d got %v, want %v", rank, got, want)
				}
			}
		})
	}
}

func TestOnlyACallThatIsTheSameOnEveryRankIsSymmetric(t *testing.T) {
	group := onDevices(t)[0]
	for _, test := range []struct {
		call                        Call
		isSymmetric, packs, unpacks bool
	}{
		{Call{Name: "all_reduce", Inputs: floats(2), Outputs: floats(2)}, true, false, false},
		{Call{Name: "all_reduce", Reduction: Average, Inputs: floats(2), Outputs: floats(2)}, true, false, true},
		{Call{Name: "broadcast", Peer: 1, Inputs: floats(2), Outputs: floats(2)}, true, false, false},
		{Call{Name: "all_gather", Inputs: floats(2), Outputs: floats(2, 2, 2)}, true, true, true},
		{Call{Name: "all_gather", Inputs: floats(2), Outputs: floats(2, 1, 2)}, false, true, true},
		{Call{Name: "all_to_all", Width: 1, Inputs: floats(3), Outputs: floats(3)}, false, true, true},
		{Call{Name: "reduce", Peer: 1, Inputs: floats(2)}, false, true, false},
	} {
		l := group.Lower(&test.call)
		if l.IsSymmetric != test.isSymmetric || (l.Pack != nil) != test.packs || (l.Unpack != nil) != test.unpacks {
			t.Errorf("%+v gave %+v", test, l)
		}
	}
}

func TestACallWithNoElementsHasNoKernels(t *testing.T) {
	if l := onDevices(t)[0].Lower(&Call{Name: "all_gather", Inputs: floats(0), Outputs: floats(0, 0, 0)}); l != (Lowered{}) {
		t.Errorf("got %+v", l)
	}
}

func TestEveryDTypeCanBeMoved(t *testing.T) {
	group := onDevices(t)[0]
	for dtype := hlo.Bool; dtype <= hlo.Complex128; dtype++ {
		chunk, whole := vectors(dtype, 2), vectors(dtype, 2*ranks)
		for _, call := range []Call{
			{Name: "broadcast", Inputs: chunk, Outputs: chunk},
			{Name: "all_gather", Inputs: chunk, Outputs: whole},
			{Name: "all_to_all", Inputs: whole, Outputs: whole},
		} {
			if got := group.Lower(&call).Exchange.Outputs[0]; !got.Equal(call.Outputs[0]) {
				t.Errorf("%s gives %v, want %v", call.Name, got, call.Outputs[0])
			}
		}
	}
}

func TestASendAndItsRecvShareOneExchangeOnTwoDevices(t *testing.T) {
	groups := onDevices(t)
	send := groups[2].Lower(&Call{Name: "send", Peer: 0, Inputs: floats(2)}).Exchange
	recv := groups[0].Lower(&Call{Name: "recv", Peer: 2, Outputs: floats(2)}).Exchange
	if !send.Equal(recv) {
		t.Error("the kernels differ")
	}
	for _, kernel := range []*kernel.Kernel{send, recv} {
		if got := kernel.Collective.Devices(); !slices.Equal(got, []int{6, 7}) {
			t.Errorf("got the devices %v, want the two ends", got)
		}
	}
}

func TestBadArgumentsRaiseValueError(t *testing.T) {
	group := onDevices(t)[0]
	reducing := func(reduction Reduction, dtype hlo.DType) Call {
		return Call{Name: "all_reduce", Reduction: reduction, Inputs: vectors(dtype, 2), Outputs: vectors(dtype, 2)}
	}
	for want, call := range map[string]Call{
		"must have one dtype":                          {Name: "all_gather", Inputs: floats(2), Outputs: vectors(hlo.Int32, 6)},
		"cannot be divided among 3 ranks":              {Name: "reduce_scatter", Inputs: floats(7), Outputs: floats(2)},
		"it got 2 tensors for 3 ranks":                 {Name: "all_gather", Inputs: floats(2), Outputs: floats(2, 2)},
		"2 elements in the input, but 3 in the output": {Name: "all_gather", Inputs: floats(2), Outputs: floats(9)},
		"must have one size":                           {Name: "gather", Inputs: floats(2), Outputs: floats(2, 2, 3)},
		"there is no rank 3 in a group of 3":           {Name: "broadcast", Peer: 3, Inputs: floats(2), Outputs: floats(2)},
		"there is no rank -1":                          {Name: "recv", Peer: -1, Outputs: floats(2)},
		"rank 0 cannot be its own peer":                {Name: "send", Inputs: floats(2)},
		"ReduceOp.BAND cannot be used on f32":          reducing(And, hlo.Float32),
		"ReduceOp.MAX cannot be used on complex<f32>":  reducing(Max, hlo.Complex64),
		"ReduceOp.AVG cannot be used on i1":            reducing(Average, hlo.Bool),
		"ReduceOp.SUM cannot be used on f8E5M2":        reducing(Sum, hlo.Float8E5M2),
	} {
		err := fault.Catch(func() { group.Lower(&call) })
		if err == nil || fault.KindOf(err) != fault.Value || !strings.HasPrefix(err.Error(), call.Name) || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want %q", err, want)
		}
	}
}
