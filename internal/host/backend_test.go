package host

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestChooseBackend(t *testing.T) {
	cuda := map[string]string{"cuda": "plugin.so"}
	for _, c := range []struct {
		setting       string
		host          Host
		want, refusal string
	}{
		{"", Host{}, "cpu", ""},
		{"", Host{TPUs: []string{"0x006f"}, GPUs: 1, Plugins: cuda}, "tpu", ""},
		{"auto", Host{GPUs: 1, Plugins: cuda}, "cuda", ""},
		{"", Host{GPUs: 1}, "cpu", ""},
		{"", Host{Plugins: cuda}, "cpu", ""},
		{" CPU\t", Host{TPUs: []string{"0x006f"}}, "cpu", ""},
		{" /My/Plugin.so ", Host{}, "/My/Plugin.so", ""},
		{"tpu", Host{}, "", "no TPU"},
		{"tpu", Host{Plugins: map[string]string{"tpu": "libtpu.so"}}, "tpu", ""},
		{"gpu", Host{}, "", "auto, tpu, cuda, cpu"},
	} {
		c.host.Environment = map[string]string{"TORCH_TPU_BACKEND": c.setting}
		got, err := c.host.ChooseBackend()
		if got != c.want || (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%q on %+v gave %q and %v", c.setting, c.host, got, err)
		}
	}
}

func TestATPUWithoutLibtpuIsAnError(t *testing.T) {
	_, err := (Host{TPUs: []string{"0x006f"}, Plugins: map[string]string{"cpu": "plugin.so"}}).Connect()
	if err == nil || !strings.Contains(err.Error(), "[tpu]") {
		t.Errorf("got %v", err)
	}
}

func TestACUDALibraryComesAfterThoseThatItNeeds(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "[env]")
	var want []string
	for _, file := range []string{"cu13/lib/libcudart.so.13", "cu13/lib/libcublasLt.so.13", "cu13/lib/libcublas.so.13", "cudnn/lib/libcudnn.so.9"} {
		path := filepath.Join(folder, file)
		if os.MkdirAll(filepath.Dir(path), 0o700) != nil || os.WriteFile(path, nil, 0o600) != nil {
			t.Fatal("cannot write", path)
		}
		want = append(want, path)
	}
	if got := (Host{GPUs: 1, NVIDIAFolders: []string{folder}}).cudaLibraries(); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestALibtpuThatIsTooOldIsRefusedWithTheRemedy(t *testing.T) {
	for version, isRefused := range map[string]bool{"0.0.17": true, "0.0.9": true, "0.0.55": false, "0.0.56.dev20260901+nightly": false, "0.1.0": false} {
		h := Host{TPUs: []string{v6e}, Plugins: map[string]string{"tpu": "absent.so"}, Wheels: map[string]string{"libtpu": version}}
		if _, err := h.LoadPlugin("tpu"); strings.Contains(err.Error(), `pip install "libtpu>=`) != isRefused {
			t.Errorf("%s: %v", version, err)
		}
	}
}

func TestTheToolkitIsThatOfTheWheels(t *testing.T) {
	folder := t.TempDir()
	h := Host{NVIDIAFolders: []string{t.TempDir(), folder}}
	if got := h.CUDAToolkit(); got != "" {
		t.Errorf("found %s", got)
	}
	if err := os.MkdirAll(filepath.Join(folder, "cu13/nvvm/libdevice"), 0o700); err != nil || h.CUDAToolkit() != filepath.Join(folder, "cu13") {
		t.Errorf("found %q, %v", h.CUDAToolkit(), err)
	}
}
