// Package platforms is the one place where the name of a plugin's platform decides anything.
package platforms

import (
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/cpu"
	"torchtpu-go/internal/target/cuda"
	"torchtpu-go/internal/target/tpu"
)

var targets = map[string]target.Target{"cpu": cpu.Target, "tpu": tpu.Target, "cuda": cuda.Target}

// TargetOf returns the target for a platform, as its plugin names it. An unknown one gets portable programs.
func TargetOf(platform string) target.Target {
	if t, isKnown := targets[platform]; isKnown {
		return t
	}
	t := target.Plain()
	t.JAXPlatform = platform
	return t
}
