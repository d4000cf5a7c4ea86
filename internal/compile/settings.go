package compile

import (
	"errors"
	"os"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/tpu"
)

// Settings are the user's choices for a Compiler.
type Settings struct {
	// Verifies has every hit in a cache built anew and compared, and the IR checked after each pass.
	Verifies                                                 bool
	isPortable, roundsAsTPU, isAtFullEffort, takesFormsOfTPU bool
	// exporter is nil unless JAX's kernels are wanted.
	exporter *jax.Exporter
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
	var exporter *jax.Exporter
	if kernels == "pallas" && len(machine.JAXExporter) == 0 {
		kernelsErr = errors.New("TORCH_TPU_KERNELS=pallas needs JAX: install torchtpu-go with the extra [pallas]")
	} else if kernels == "pallas" {
		exporter = jax.ExporterFor(machine.JAXExporter)
	}
	effort, effortErr := machine.Keyword("TORCH_TPU_EFFORT", "auto", "full")
	forms, formsErr := machine.Keyword("TORCH_TPU_FORMS", "native", "tpu")
	verifies, verifyErr := machine.Switch("TORCH_TPU_VERIFY", false)
	progress, progressErr := progressOn(os.Stderr, machine)
	return Settings{verifies, kernels == "portable", numerics == "tpu", effort == "full", forms == "tpu", exporter, disk, progress},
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
	return s.withPallas(t)
}

// PlannedTarget returns the target for a TPU that is not there. It takes JAX's kernels if the script does. The other
// settings are for checking values on the running backend.
func (s Settings) PlannedTarget() target.Target { return s.withPallas(tpu.Target) }

func (s Settings) withPallas(t target.Target) target.Target {
	if s.exporter == nil {
		return t
	}
	return tpu.WithPallas(t, s.exporter.Export)
}
