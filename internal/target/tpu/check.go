package tpu

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"torchtpu-go/internal/stablehlo"
)

// The checker reads a program's text and not our IR, so it shares no mistake with the passes, and can be given any module.

// Finding is something that a TPU would refuse, or would run badly.
type Finding struct {
	// Origin names the op that it came from.
	Origin, What string
	IsRefusal    bool
}

func (f Finding) String() string { return f.Origin + ": " + f.What }

type check struct {
	what      string
	isRefusal bool
	applies   func(op *stablehlo.Op) bool
}

func takes(dtypes ...string) func(*stablehlo.Op) bool {
	return func(op *stablehlo.Op) bool { return slices.Contains(dtypes, op.Operands[0].DType) }
}

// slicing matches a gather or a scatter that moves whole slices.
var slicing = regexp.MustCompile(`(offset|update_window)_dims = \[\d`)

func movesSingleElements(op *stablehlo.Op) bool {
	return !slicing.MatchString(op.Text) && op.Operands[0].Elements() <= mostComparedPlaces
}

var checks = map[string]check{
	"bitcast_convert": {"a TPU refuses a bitcast from float64", true, func(op *stablehlo.Op) bool {
		return takes("f64")(op) && op.Results[0].DType != "f64"
	}},
	"dot_general": {"a TPU refuses a matmul of 64-bit integers", true, takes("i64", "ui64")},
	"fft":         {"a TPU refuses a Fourier transform in double precision", true, takes("f64", "complex<f64>")},
	"ragged_dot":  {"a TPU may refuse a ragged dot that is not in bfloat16, or ignore its precision", false, takes("f16", "f32")},
	"all_reduce":  {"a TPU may refuse an all-reduce of complex numbers", false, takes("complex<f32>", "complex<f64>")},
	"custom_call": {"a TPU has no handler for this custom call", true, func(op *stablehlo.Op) bool {
		return strings.Contains(op.Text, "api_version = 4")
	}},
	"logistic": {"before TPU 8, logistic is less accurate than 1 / (1 + exp(-x))", false, func(*stablehlo.Op) bool { return true }},
	"gather":   {"a gather of single elements from a short array is slower than comparing", false, movesSingleElements},
	"scatter":  {"a scatter of single elements into a short array is slower than comparing", false, movesSingleElements},
	"dynamic_slice": {"a dynamic_slice with constant starts is slower than a slice", false, func(op *stablehlo.Op) bool {
		varies := func(start *stablehlo.Value) bool { return start.Op == nil || start.Op.Name != "constant" }
		return len(op.Operands) > 1 && !slices.ContainsFunc(op.Operands[1:], varies)
	}},
}

// Check lists what a TPU would refuse in a main function, or would run badly.
func Check(main *stablehlo.Block, tuplesArguments bool) (findings []Finding) {
	if count := len(main.Params); count > mostArguments && !tuplesArguments {
		findings = append(findings, Finding{"main", fmt.Sprintf("%d arguments are too many for a TPU, unless they are in a tuple", count), true})
	}
	for op := range main.Walk() {
		if c, found := checks[op.Name]; found && len(op.Operands) > 0 && c.applies(op) {
			if finding := (Finding{op.Origin, c.what, c.isRefusal}); !slices.Contains(findings, finding) {
				findings = append(findings, finding)
			}
		}
	}
	return findings
}
