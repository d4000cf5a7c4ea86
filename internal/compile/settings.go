package compile

import (
	"errors"
	"os"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/tpu"
)

// Settings are the user's choices for a Compiler.
type Settings struct {
	// Verifies has every hit in a cache built anew and compared, and the IR checked after each pass.
	Verifies                                                 bool
	isPortable, roundsAsTPU, isAtFullEffort, takesFormsOfTPU bool
	// disk is nil if the cache is off.
	disk *cache.Disk
	// progress is nil if none is shown.
	progress *progress
}

// SettingsOf reads the host's variables. It starts nothing, so a bad value can still be corrected.
func SettingsOf(machine host.Host) (s Settings, err error) {
	disk, diskErr := machine.Disk()
	numerics, numericsErr := machine.Keyword("TORCH_TPU_NUMERICS", "native", "tpu")
	kernels, kernelsErr := machine.Keyword("TORCH_TPU_KERNELS", "tuned", "portable", "pallas")
	effort, effortErr := machine.Keyword("TORCH_TPU_EFFORT", "auto", "full")
	forms, formsErr := machine.Keyword("TORCH_TPU_FORMS", "native", "tpu")
	verifies, verifyErr := machine.Switch("TORCH_TPU_VERIFY", false)
	progress, progressErr := progressOn(os.Stderr, machine)
	return Settings{verifies, kernels == "portable", numerics == "tpu", effort == "full", forms == "tpu", disk, progress},
		errors.Join(diskErr, numericsErr, kernelsErr, effortErr, formsErr, verifyErr, progressErr)
}

// Apply returns a target as the settings change it.
func (s Settings) Apply(t target.Target) target.Target {
	if s.takesFormsOfTPU {
		t = tpu.WithForms(t)
	}
	if s.isPortable {
		t = t.Portable()
	}
	if s.isAtFullEffort {
		t = t.AtFullEffort()
	}
	if s.roundsAsTPU {
		t = tpu.WithRounding(t)
	}
	return t
}
