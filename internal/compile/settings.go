package compile

import (
	"errors"
	"os"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

// Settings are the user's choices for a Compiler.
type Settings struct {
	// Verifies has every hit in a cache built anew and compared, and the IR checked after each pass.
	Verifies                                                                bool
	isPortable, roundsAsTPU, isAtFullEffort, takesFormsOfTPU, prefersPallas bool
	// exporter is nil if JAX is not installed.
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
	if len(machine.JAXExporter) > 0 {
		exporter = jax.ExporterFor(machine.JAXExporter)
	} else if kernels == "pallas" {
		kernelsErr = errors.New("TORCH_TPU_KERNELS=pallas needs JAX: install torchtpu-go with the extra [pallas]")
	}
	effort, effortErr := machine.Keyword("TORCH_TPU_EFFORT", "auto", "full")
	forms, formsErr := machine.Keyword("TORCH_TPU_FORMS", "native", "tpu")
	verifies, verifyErr := machine.Switch("TORCH_TPU_VERIFY", false)
	progress, progressErr := progressOn(os.Stderr, machine)
	return Settings{verifies, kernels == "portable", numerics == "tpu", effort == "full", forms == "tpu", kernels == "pallas", exporter, disk, progress},
		errors.Join(diskErr, numericsErr, kernelsErr, effortErr, formsErr, verifyErr, progressErr)
}

// Apply returns a target as the settings change it.
func (s Settings) Apply(t target.Target, chip *tpus.Generation) target.Target {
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
	if s.exporter != nil && !s.isPortable && (s.prefersPallas || t.JAXPlatform == "tpu") {
		t = tpu.WithPallas(t, tpu.Pallas{Chip: chip, Export: s.exporter.Export, TakesAll: s.prefersPallas})
	}
	return t
}

// PlannedTarget returns the target for a device that is not there. It follows the script's choice of kernels. The other
// settings are for checking values on the running backend.
func (s Settings) PlannedTarget(t target.Target, chip *tpus.Generation) target.Target {
	return Settings{isPortable: s.isPortable, prefersPallas: s.prefersPallas, exporter: s.exporter}.Apply(t, chip)
}

// ModelledTarget is PlannedTarget for the cost model, which needs no code for JAX's kernels, and so no JAX.
func (s Settings) ModelledTarget(chip *tpus.Generation) target.Target {
	if s.isPortable {
		return s.PlannedTarget(tpu.Target, chip)
	}
	return tpu.WithPallas(tpu.Target, tpu.Pallas{Chip: chip, TakesAll: s.prefersPallas})
}
