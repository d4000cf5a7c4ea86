// Package target says what a target is, and holds the passes that several share. Each target is a package below this
// one. A target is data, so a program for any of them can be built on any machine.
package target

import (
	"maps"
	"slices"
	"strings"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// Target is what a program is compiled for. Other packages read its fields, and never ask which platform it stands for.
type Target struct {
	Forms
	// Flags are XLA's debug options, by name.
	Flags map[string]any
	// QuickFlags go on top of those for a program with too little work to be worth optimising.
	QuickFlags map[string]any
	// SteadyFlags go on top of those in turn for a merged program, which is sure to run many times.
	SteadyFlags map[string]any
	// Passes run in order, and leave no composite.
	Passes []Pass
	// JAXKernels are tried before Kernels. They bring their own arithmetic, so no pass opens a composite that one takes.
	JAXKernels Kernels
	// JAXPlatform is what JAX is asked to export them for.
	JAXPlatform string
	// ToolkitFlag names the flag, if any, that tells the compiler where NVIDIA's tools are.
	ToolkitFlag string

	// IsOnHost says that the device is the host's processor. Its buffers lie in the host's memory, and its collectives
	// run through Gloo. No setting changes this.
	IsOnHost bool
	// RoundsToBFloat16 says that matmuls and convolutions work on bfloat16 parts of their operands.
	RoundsToBFloat16 bool
	// StoresTiles says that the device pads each array to whole tiles.
	StoresTiles bool
	// CompilesByTiming says that the compiler chooses kernels by timing them, so two of its results need not agree.
	CompilesByTiming bool
}

// Forms are the choices that one target can take over from another, so that their values can be checked on its backend.
type Forms struct {
	Kernels Kernels
	// LoadLibrary, if set, returns the target with the kernels of a library that the machine may have. With an error,
	// it returns the target as it was.
	LoadLibrary func(Target, Machine) (Target, error)
	// Above MostArguments, if that is set, a program takes its arguments in one tuple.
	MostArguments int
	// PinsStarts makes the start of a slice a constant until it has been seen to change. That costs a compile.
	PinsStarts bool
	// NamesDevice has each rank of a job compile for its own device. An executable for a TPU may check its chip's place, so
	// one rank's is not safe for another to load.
	NamesDevice bool
	// InFlight is how many launches the plugin may hold at once, if memory allows. With zero it holds two.
	InFlight int
}

// Machine is what a library of kernels needs to know of a backend that has started.
type Machine struct {
	Plugin *pjrt.Plugin
	// OneDNN is the path of that library, if it is installed, and Threads the number that it may use.
	// LAPACK is the path of a library that may have those routines.
	OneDNN, LAPACK string
	Threads        int
}

// Pass is one rewrite of a whole program. It keeps the results, and may add parameters only at the end.
type Pass struct {
	Name string
	Run  func(Target, *hlo.Func) *hlo.Func
}

// Rewriting returns the pass that applies a rewrite to each instruction.
func Rewriting(name string, rewrite hlo.Rewrite) Pass {
	return Pass{name, func(_ Target, f *hlo.Func) *hlo.Func { return f.Rewritten(rewrite) }}
}

// Every target has these passes.
var (
	ChooseKernels    = Pass{"choose kernels", Target.withKernels}
	InlineComposites = Pass{"inline composites", func(_ Target, f *hlo.Func) *hlo.Func { return f.Inlined() }}
	AddFences        = Pass{"add fences", func(_ Target, f *hlo.Func) *hlo.Func { return f.Fenced() }}
)

// ExcessPrecision is a flag that every target turns off. PyTorch rounds after every op, and by default XLA skips a
// round trip through a narrow float.
const ExcessPrecision = "xla_allow_excess_precision"

// Plain returns the target for an accelerator of which nothing is known. Its programs are portable.
func Plain() Target {
	return Target{
		// JAX lets as many launches be in flight.
		Forms:  Forms{InFlight: 32},
		Flags:  map[string]any{ExcessPrecision: false},
		Passes: []Pass{SplitLongContractions, ChooseKernels, InlineComposites, AddFences},
	}
}

// Portable returns the target with no kernels of its own, so that every composite runs its body.
func (t Target) Portable() Target {
	t.Kernels, t.JAXKernels, t.LoadLibrary = nil, nil, nil
	return t
}

// WithoutJAX returns the target with none of JAX's kernels.
func (t Target) WithoutJAX() Target {
	t.JAXKernels = nil
	return t
}

// HasPass reports whether the target runs a pass of that name.
func (t Target) HasPass(pass Pass) bool { return t.placeOf(pass) >= 0 }

// WithPassAfterInlining adds a pass that is to see the bodies of composites too.
func (t Target) WithPassAfterInlining(pass Pass) Target {
	t.Passes = slices.Insert(slices.Clone(t.Passes), t.placeOf(InlineComposites)+1, pass)
	return t
}

func (t Target) placeOf(pass Pass) int {
	return slices.IndexFunc(t.Passes, func(other Pass) bool { return other.Name == pass.Name })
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
