// Package tpu is the target for libtpu. It also lends a TPU's forms and rounding to other targets, and checks a
// program's text for what a TPU would refuse.
package tpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// The kernels in this table are made of instructions that any backend runs.
var kernels = target.Kernels{
	hlo.MatMulName: narrowMatMul, hlo.MaxGradientName: selectAndScatter, hlo.UnflushedName: onNumbers,
	hlo.BasisName: householderProduct, hlo.EighName: eigh,
}

// The CPU plugin can read XLA's ragged dot, its LU decomposition and a Pallas kernel, but cannot run them.
var chipKernels = target.Kernels{hlo.GroupedMatMulName: raggedDot, hlo.GroupedSumsName: raggedDot, hlo.ExportedName: exportedForTPU, hlo.LUName: luDecomposition}

// Target serves every generation. WithPallas adds the kernels that depend on one.
var Target = func() target.Target {
	t := WithForms(target.Plain())
	t.Kernels, t.JAXPlatform, t.RoundsToBFloat16, t.StoresTiles = t.Kernels.With(chipKernels), "tpu", true, true
	return t
}()

// WithForms returns a target with those choices of the tpu target that any backend can run, so that the values of a
// TPU's programs can be checked there.
func WithForms(t target.Target) target.Target {
	if t.HasPass(takeForms) {
		return t
	}
	t.Forms = target.Forms{Kernels: kernels, MostArguments: mostArguments, PinsStarts: true, NamesDevice: true, InFlight: target.Plain().InFlight}
	t.Passes = slices.Concat([]target.Pass{splitGrouped}, t.Passes)
	return t.WithPassAfterInlining(takeForms)
}

// WithRounding returns a target with its matmuls and convolutions rounded as a TPU rounds them.
func WithRounding(t target.Target) target.Target {
	if !t.RoundsToBFloat16 {
		t.Passes, t.RoundsToBFloat16 = slices.Concat([]target.Pass{round}, t.Passes), true
	}
	return t
}
