package device

import (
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
		{"", Host{HasTPU: true, HasGPU: true, Plugins: cuda}, "tpu", ""},
		{"auto", Host{HasGPU: true, Plugins: cuda}, "cuda", ""},
		{"", Host{HasGPU: true}, "cpu", ""},
		{"", Host{Plugins: cuda}, "cpu", ""},
		{" CPU\t", Host{HasTPU: true}, "cpu", ""},
		{" /My/Plugin.so ", Host{}, "/My/Plugin.so", ""},
		{"tpu", Host{}, "", "no TPU"},
		{"gpu", Host{}, "", "auto, tpu, cuda, cpu"},
	} {
		c.host.Environment = map[string]string{"TORCH_TPU_BACKEND": c.setting}
		got, err := c.host.chooseBackend()
		if got != c.want || (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%q on %+v gave %q and %v", c.setting, c.host, got, err)
		}
	}
}

func TestATPUWithoutLibtpuIsAnError(t *testing.T) {
	_, err := Start(Host{HasTPU: true, Plugins: map[string]string{"cpu": "plugin.so"}})
	if err == nil || !strings.Contains(err.Error(), "[tpu]") {
		t.Errorf("got %v", err)
	}
}
