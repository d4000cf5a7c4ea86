package target

import (
	"maps"
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
)

// Optimised code takes ten times as long to compile, and gains nothing on small arrays: there the host sets
// the pace. So a program whose instructions touch few elements, on average, is compiled quickly. The choice
// follows from the program alone, so it is the same in every run.
const maxQuickElements = 1024

// AtFullEffort returns the target that optimises every program.
func (t Target) AtFullEffort() Target {
	t.QuickFlags = nil
	return t
}

// AtSteadyEffort returns the target for a merged program.
func (t Target) AtSteadyEffort() Target {
	if t.QuickFlags != nil {
		t.QuickFlags = maps.Clone(t.QuickFlags)
		maps.Copy(t.QuickFlags, t.SteadyFlags)
	}
	return t
}

// FlagsFor returns the flags for a program that has been through the target's passes.
func (t Target) FlagsFor(f *hlo.Func) map[string]any {
	flags := maps.Clone(t.Flags)
	if elements, instructions := workOf(f); t.QuickFlags != nil && elements <= float64(maxQuickElements*instructions) && !hasNarrowFloats(f) {
		maps.Copy(flags, t.QuickFlags)
	}
	return flags
}

// Unoptimised code moves a narrow float by way of float32, which changes the payload of a NaN.
func hasNarrowFloats(f *hlo.Func) bool {
	for in := range f.Walk() {
		if slices.ContainsFunc(in.Results(), func(t hlo.Type) bool { return t.DType.IsFloat() && t.DType.Size() < 4 }) {
			return true
		}
	}
	return false
}

// workOf counts the elements that compiled code will touch, and the instructions that touch them.
func workOf(f *hlo.Func) (elements float64, instructions int) {
	for in := range f.Instrs() {
		switch in.Name() {
		case "stablehlo.constant", "stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.custom_call", "stablehlo.optimization_barrier":
			continue
		case hlo.ImportedName:
			return math.Inf(1), 0
		case "stablehlo.while", "func.call":
			if in.IsRare() {
				continue
			}
			for _, region := range in.Regions() {
				inner, count := workOf(region)
				elements, instructions = elements+float64(tripsOf(in))*inner, instructions+count
			}
			continue
		}
		elements, instructions = elements+float64(touchedBy(in)), instructions+1
	}
	return elements, instructions
}

// tripsOf guesses how often a region runs. Most loops walk along a dimension of what they carry.
func tripsOf(in hlo.Instr) int {
	trips := 1
	if in.Name() == "stablehlo.while" {
		for _, t := range in.Operands() {
			trips = slices.Max(append([]int{trips}, t.Dims...))
		}
	}
	return trips
}

func touchedBy(in hlo.Instr) int {
	switch operands := in.Operands(); in.Name() {
	case "stablehlo.dynamic_update_slice":
		return operands[1].Elements()
	case "stablehlo.slice", "stablehlo.dynamic_slice", "stablehlo.gather":
		return in.Results()[0].Elements()
	default:
		most := in.Results()[0].Elements()
		for _, t := range operands {
			most = max(most, t.Elements())
		}
		return most
	}
}
