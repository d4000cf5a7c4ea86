package pjrt_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/pjrt"
)

const doubleInPlace = `func.func public @main(%x: tensor<3xf32> {tf.aliasing_output = 0 : i32}) -> tensor<3xf32> {
  %y = stablehlo.add %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}`

func TestDonationConsumesTheInput(t *testing.T) {
	client := bt.Client(t)
	executable, err := client.Compile(doubleInPlace, 1, pjrt.CompileOptions{})
	bt.Must(t, err)
	defer executable.Destroy()
	// Executables are portable, so the last device serves as well as the first.
	device := client.Devices[len(client.Devices)-1]
	input, err := device.Upload(bt.Bytes([]float32{1, 2, 3}), "f32", []int{3})
	bt.Must(t, err)
	defer input.Destroy()

	outputs, done, err := executable.Execute(device, []pjrt.Buffer{input})
	bt.Must(t, err)
	bt.Must(t, done.Await())
	defer outputs[0].Destroy()
	data := make([]byte, 12)
	bt.Must(t, outputs[0].Download(data, 1))
	if got := bt.Floats(data); !slices.Equal(got, []float32{2, 4, 6}) {
		t.Errorf("got %v", got)
	}
	if input.Download(data, 1) == nil {
		t.Error("the donated input can still be read")
	}
}

func TestFailuresAreErrors(t *testing.T) {
	client := bt.Client(t)
	if _, err := client.Compile("not a program", 1, pjrt.CompileOptions{}); err == nil {
		t.Error("bad text compiled")
	}
	// This also shows that the flags reach the compiler.
	_, err := client.Compile(doubleInPlace, 1, pjrt.CompileOptions{Flags: map[string]any{"xla_no_such_flag": true}})
	if err == nil || !strings.Contains(err.Error(), "xla_no_such_flag") {
		t.Errorf("an unknown flag gave %v", err)
	}
	if _, err := pjrt.Load("/no/such/plugin.so"); err == nil || !strings.Contains(err.Error(), "plugin.so") {
		t.Errorf("a missing plugin gave %v", err)
	}
	if _, err := pjrt.Load("libm.so.6"); err == nil || !strings.Contains(err.Error(), "GetPjrtApi") {
		t.Errorf("a library that is no plugin gave %v", err)
	}
}

// `make conformance` names the newest plugin that installs without a TPU.
func TestOurArgumentsAreLargeEnoughForEachPlugin(t *testing.T) {
	plugins := []*pjrt.Plugin{bt.Client(t).Plugin()}
	if path := os.Getenv("TORCH_TPU_NEWEST_PLUGIN"); path != "" {
		newest, err := pjrt.Load(path)
		bt.Must(t, err)
		plugins = append(plugins, newest)
	}
	for _, plugin := range plugins {
		t.Logf("version 0.%d", plugin.Version())
		for _, misfit := range plugin.Misfits() {
			t.Error(misfit)
		}
	}
}
