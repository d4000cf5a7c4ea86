// Package target holds all that is known of each backend: its compiler flags, its passes, and its
// kernels for composites. A target is data, so a program for any of them can be built on any machine.
package target

import (
	"maps"
	"slices"
	"strings"

	"torchtpu-go/internal/hlo"
)

// Target is what a program is compiled for.
type Target struct {
	// Flags are XLA's debug options, by name.
	Flags map[string]any
	// QuickFlags go on top of those for a program with too little work to be worth optimising.
	QuickFlags map[string]any
	// Passes run in order, and leave no composite.
	Passes []Pass
	// Kernels holds the replacement for each composite that has one. A replacement may decline, by
	// returning nil. The composite's body then runs.
	Kernels map[string]hlo.Rewrite
	// Above MostArguments, if that is set, a program takes its arguments in one tuple.
	MostArguments int
	// PinsStarts makes the start of a slice a constant until it has been seen to change. That costs a compile.
	PinsStarts bool
	// InFlight is how many launches the plugin may hold at once, if memory allows. With zero it holds two.
	InFlight int
}

// Pass is one rewrite of a whole program. It keeps the results, and may add parameters only at the end.
type Pass struct {
	Name string
	Run  func(Target, *hlo.Func) *hlo.Func
}

var (
	chooseKernels    = Pass{"choose kernels", Target.withKernels}
	inlineComposites = Pass{"inline composites", func(_ Target, f *hlo.Func) *hlo.Func { return f.Inlined() }}
	addFences        = Pass{"add fences", func(_ Target, f *hlo.Func) *hlo.Func { return f.Fenced() }}
)

// PyTorch rounds after every op. By default XLA skips a round trip through a narrow float.
const excessPrecision = "xla_allow_excess_precision"

var (
	CPU = Target{
		Flags: map[string]any{
			excessPrecision: false,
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
		Passes: []Pass{splitLongContractions, chooseKernels, convolveGroupsApart, inlineComposites, widenLongSums, findExtremaInLanes, pinBFloat16Operands, moveNarrowFloatsAsBits, addFences},
		Kernels: map[string]hlo.Rewrite{
			hlo.MatMulName: cpuMatMul, hlo.MaxPositionsName: cpuMaxPositions, hlo.MaxGradientName: cpuMaxGradient,
		},
	}
	TPU = Target{
		Flags: plain.Flags, Passes: []Pass{splitLongContractions, chooseKernels, inlineComposites, takeFormsOfTPU, addFences},
		Kernels: map[string]hlo.Rewrite{
			hlo.MatMulName: narrowMatMul, hlo.GroupedMatMulName: raggedDot, hlo.GroupedSumsName: raggedDot,
			hlo.MaxGradientName: selectAndScatter, hlo.ExportedName: exportedForTPU, hlo.UnflushedName: onNumbers,
		},
		MostArguments: mostTPUArguments, PinsStarts: true, InFlight: plain.InFlight,
	}
	CUDA = plain

	// JAX lets as many launches be in flight.
	plain = Target{InFlight: 32, Flags: map[string]any{excessPrecision: false}, Passes: []Pass{splitLongContractions, chooseKernels, inlineComposites, addFences}}
)

// Of returns the target for a platform, as its plugin names it. An unknown one gets portable programs.
func Of(platform string) Target {
	switch platform {
	case "cpu":
		return CPU
	case "tpu":
		return TPU
	case "cuda":
		return CUDA
	}
	return plain
}

// Portable returns the target with no kernels of its own, so that every composite runs its body.
func (t Target) Portable() Target {
	t.Kernels = nil
	return t
}

// RoundingAsTPU returns the target with its matmuls and convolutions rounded as a TPU rounds them.
func (t Target) RoundingAsTPU() Target {
	t.Passes = slices.Concat([]Pass{roundAsTPU}, t.Passes)
	return t
}

// WithFormsOfTPU returns the target with the choices of the tpu target, so that the values of a TPU's programs can
// be checked on another backend.
func (t Target) WithFormsOfTPU() Target {
	t.Kernels, t.MostArguments, t.PinsStarts, t.InFlight = maps.Clone(TPU.Kernels), TPU.MostArguments, TPU.PinsStarts, TPU.InFlight
	// The CPU plugin can read XLA's ragged dot and a Pallas kernel, but cannot run them.
	delete(t.Kernels, hlo.ExportedName)
	delete(t.Kernels, hlo.GroupedMatMulName)
	delete(t.Kernels, hlo.GroupedSumsName)
	return t.withPassAfterInlining(takeFormsOfTPU)
}

// withPassAfterInlining adds a pass that is to see the bodies of composites too.
func (t Target) withPassAfterInlining(pass Pass) Target {
	at := slices.IndexFunc(t.Passes, func(other Pass) bool { return other.Name == inlineComposites.Name }) + 1
	t.Passes = slices.Insert(slices.Clone(t.Passes), at, pass)
	return t
}

// Overridden returns flags with the user's on top.
func Overridden(flags map[string]any, users map[string]string) map[string]any {
	flags = maps.Clone(flags)
	for name, value := range users {
		flags[name] = value
		// XLA reads numbers and the names of enums from text, but not bools.
		if strings.EqualFold(value, "true") || strings.EqualFold(value, "false") {
			flags[name] = strings.EqualFold(value, "true")
		}
	}
	return flags
}

// withKernels replaces the composites that the target has kernels for, within other composites too.
func (t Target) withKernels(f *hlo.Func) *hlo.Func {
	var choose hlo.Rewrite
	choose = func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
		if !in.IsComposite() {
			return nil
		}
		if kernel := t.Kernels[in.Name()]; kernel != nil {
			if results := kernel(in, operands); results != nil {
				return results
			}
		}
		return in.Body(operands, choose)
	}
	return f.Rewritten(choose)
}
