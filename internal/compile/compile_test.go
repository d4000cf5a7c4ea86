package compile_test

import (
	"slices"
	"strings"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/cpu"
	"torchtpu-go/internal/target/cuda"
	"torchtpu-go/internal/target/tpu"
)

// matmulProgram multiplies its input by its transpose, within a composite of its own.
func matmulProgram() *program.Program {
	var b kernel.Builder
	x := b.Input(kernel.Operand, hlo.Type{DType: hlo.Float32, Dims: []int{2, 3}})
	return program.Of(b.Kernel(hlo.Composite("gram", nil, []hlo.Value{x}, func(x []hlo.Value) []hlo.Value {
		return []hlo.Value{x[0].MatMul(x[0].Transpose(1, 0))}
	})...))
}

func run(t *testing.T, chosen target.Target, x bt.Array) bt.Array {
	client := bt.Client(t)
	compiler := compile.New(bt.Host(t), client, compile.Settings{Verifies: true}, nil)
	compiler.Target = chosen
	entry, _, err := compiler.Get(matmulProgram())
	bt.Must(t, err)
	defer entry.Release()
	executable, err := entry.Wait()
	bt.Must(t, err)
	input, err := client.Devices[0].Upload(bt.Bytes(x.Values), "f32", x.Dims)
	bt.Must(t, err)
	nan, err := client.Devices[0].Upload([]byte{0, 0, 0xc0, 0x7f}, "f32", nil)
	bt.Must(t, err)
	outputs, done, err := executable.Execute(client.Devices[0], []pjrt.Buffer{input, nan})
	bt.Must(t, err)
	bt.Must(t, done.Await())
	data := make([]byte, 16)
	bt.Must(t, outputs[0].Download(data, 2))
	return bt.Array{Dims: []int{2, 2}, Values: bt.Floats(data)}
}

func TestATargetsKernelReplacesACompositeThereAlone(t *testing.T) {
	plugin, err := bt.Host(t).LoadPlugin("cpu")
	bt.Must(t, err)
	bt.Must(t, plugin.RegisterHandler("test_matmul", bt.MatMulHandler()))
	custom := cpu.Target
	custom.Kernels = map[string]hlo.Rewrite{hlo.MatMulName: func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
		return operands[0].Builder().CustomCall("test_matmul", nil, in.Results(), operands...)
	}}
	x := bt.Array{Dims: []int{2, 3}, Values: []float32{1, 2, 3, 4, 5, 6}}
	want, before := bt.Array{Dims: []int{2, 2}, Values: []float32{14, 32, 32, 77}}, bt.MatMulCalls()
	for _, chosen := range []target.Target{custom, custom.Portable(), cpu.Target, tpu.WithRounding(cpu.Target)} {
		bt.RequireClose(t, run(t, chosen, x), want)
		if calls := bt.MatMulCalls() - before; calls != 1 {
			t.Errorf("the handler has run %d times", calls)
		}
	}
	for _, other := range []target.Target{tpu.Target, cuda.Target} {
		source, err := compile.Lower(matmulProgram(), other, true)
		if err != nil || !strings.Contains(source.Text, "stablehlo.dot_general") || strings.Contains(source.Text, "custom_call") {
			t.Errorf("got %v and\n%s", err, source.Text)
		}
	}
}

func TestVerifyingNamesThePassThatBrokeAProgram(t *testing.T) {
	broken := tpu.Target
	broken.Passes = slices.Insert(slices.Clone(broken.Passes), 1, target.Pass{Name: "careless", Run: func(_ target.Target, f *hlo.Func) *hlo.Func {
		return f.Rewritten(func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
			return []hlo.Value{in.Repeat(hlo.Float32, append(operands[1:], operands[0].Convert(hlo.Float64))...)}
		})
	}})
	if _, err := compile.Lower(matmulProgram(), broken, true); err == nil || !strings.Contains(err.Error(), `after the pass "careless"`) {
		t.Errorf("got %v", err)
	}
}
