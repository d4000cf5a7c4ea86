package compile_test

import (
	"slices"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/platforms"
	"torchtpu-go/internal/tpus"
)

type variables = map[string]string

func targetUnder(t *testing.T, platform string, environment variables) target.Target {
	settings, err := compile.SettingsOf(host.Host{Environment: environment})
	bt.Must(t, err)
	return settings.Apply(platforms.TargetOf(platform), tpus.Usual)
}

func TestOnlyTheCPUIsOnTheHostWhateverTheSettings(t *testing.T) {
	for _, environment := range []variables{nil, {"TORCH_TPU_FORMS": "tpu", "TORCH_TPU_NUMERICS": "tpu"}, {"TORCH_TPU_KERNELS": "portable"}} {
		for _, platform := range []string{"cpu", "tpu", "cuda", "rocm"} {
			if got := targetUnder(t, platform, environment).IsOnHost; got != (platform == "cpu") {
				t.Errorf("for %s under %v, IsOnHost is %v", platform, environment, got)
			}
		}
	}
}

func TestATPUIsNotMadeToImitateItself(t *testing.T) {
	got, want := targetUnder(t, "tpu", variables{"TORCH_TPU_FORMS": "tpu", "TORCH_TPU_NUMERICS": "tpu"}), platforms.TargetOf("tpu")
	if !slices.EqualFunc(got.Passes, want.Passes, func(a, b target.Pass) bool { return a.Name == b.Name }) || len(got.Kernels) != len(want.Kernels) {
		t.Errorf("it has the passes %v and the kernels %v", got.Passes, got.Kernels)
	}
}

func TestTheFormsOfATPULeaveOutWhatTheCPUCannotRun(t *testing.T) {
	got, chip := targetUnder(t, "cpu", variables{"TORCH_TPU_FORMS": "tpu"}), platforms.TargetOf("tpu")
	if !got.PinsStarts || got.InFlight != chip.InFlight || got.MostArguments != chip.MostArguments {
		t.Errorf("the forms are %+v", got.Forms)
	}
	if got.LoadLibrary != nil || got.Kernels[hlo.GroupedMatMulName] != nil || got.Kernels[hlo.UnflushedName] == nil {
		t.Errorf("the kernels are those of %+v", got.Forms)
	}
}

func TestOnlyATPUTakesJAXsKernelsByDefault(t *testing.T) {
	for kernels, takers := range map[string][]string{"": {"tpu"}, "pallas": {"cpu", "tpu", "cuda"}, "portable": nil} {
		settings, err := compile.SettingsOf(host.Host{JAXExporter: []string{"unused"}, Environment: variables{"TORCH_TPU_KERNELS": kernels}})
		bt.Must(t, err)
		for _, platform := range []string{"cpu", "tpu", "cuda"} {
			if takes := settings.Apply(platforms.TargetOf(platform), tpus.Usual).JAXKernels != nil; takes != slices.Contains(takers, platform) {
				t.Errorf("with the kernels %q, it is %v that %s takes them", kernels, takes, platform)
			}
		}
	}
}
