// Package cuda is the target for XLA's plugin for NVIDIA's GPUs.
package cuda

import "torchtpu-go/internal/target"

// Target has no kernels of its own, since XLA calls NVIDIA's libraries by itself.
var Target = func() target.Target {
	t := target.Plain()
	t.JAXPlatform, t.CompilesByTiming = "cuda", true
	return t
}()
