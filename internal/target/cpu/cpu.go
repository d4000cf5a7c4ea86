// Package cpu is the target for XLA's CPU plugin, with its kernels in oneDNN.
package cpu

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// Target has only XLA's kernels, until its library is loaded.
var Target = target.Target{
	Forms: target.Forms{
		Kernels:     target.Kernels{hlo.MatMulName: xlaMatMul, hlo.MaxPositionsName: maxPositions, hlo.MaxGradientName: maxGradient},
		LoadLibrary: loadOneDNN,
	},
	Flags: map[string]any{
		target.ExcessPrecision: false,
		// With XNNPACK, some launches of a matmul give wrong values.
		"xla_cpu_use_xnnpack": false,
		// The fast maximum and minimum lose NaN.
		"xla_cpu_enable_fast_min_max": false,
		// A matrix times a vector reads memory faster with AVX-512, where there is one.
		"xla_cpu_prefer_vector_width": 512,
	},
	QuickFlags: map[string]any{
		"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": true,
		"xla_cpu_use_fusion_emitters": false, "xla_cpu_parallel_codegen_split_count": 1,
	},
	// These take a quarter off a merged replay of the narrow encoder in the benchmarks, for less than twice the compile.
	SteadyFlags: map[string]any{"xla_backend_optimization_level": 2, "xla_cpu_parallel_codegen_split_count": 2},
	Passes: []target.Pass{
		target.SplitLongContractions, target.ChooseKernels, convolveGroupsApart, target.InlineComposites,
		widenLongSums, findExtremaInLanes, pinBFloat16Operands, moveNarrowFloatsAsBits, target.AddFences,
	},
	JAXPlatform: "cpu",
	IsOnHost:    true,
}
