// Package cuda is the target for XLA's plugin for NVIDIA's GPUs.
package cuda

import "torchtpu-go/internal/target"

// Target has no kernels of its own, since XLA calls NVIDIA's libraries by itself.
var Target = func() target.Target {
	t := target.Plain()
	t.JAXPlatform, t.CompilesByTiming = "cuda", true
	// Without that flag, XLA takes the system's ptxas and libdevice before those of the wheels, however old they are.
	t.ToolkitFlag = "xla_gpu_cuda_data_dir"
	// XLA would give each rank a share of the matmuls to tune, and wait a day for those that loaded the program instead.
	t.Flags["xla_gpu_shard_autotuning"] = false
	// Its default schedule starts a collective only when the result is nearly due, so little would run beside it.
	t.Flags["xla_gpu_enable_latency_hiding_scheduler"] = true
	// On an H100 that scheduler takes the links to run at their best, and would leave no slack for a rank that is late.
	t.Flags["xla_gpu_enable_analytical_sol_latency_estimator"] = false
	return t
}()
