package target

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The checker reads a program's text and not our IR, so it shares no mistake with the passes, and can be given any module.

// operation is one operation of the text.
type operation struct {
	name, origin string
	// text runs from its name to its types, without its regions.
	text              string
	operands, results []shape
	// isFrom holds the name of the operation that made each operand.
	isFrom []string
}

type shape struct {
	dtype    string
	elements int
}

func (o operation) takes(dtypes ...string) bool {
	return len(o.operands) > 0 && slices.Contains(dtypes, o.operands[0].dtype)
}

// slicing matches a gather or a scatter that moves whole slices.
var slicing = regexp.MustCompile(`(offset|update_window)_dims = \[\d`)

// tpuChecks gives, for an operation, what is wrong with it, or nothing.
var tpuChecks = map[string]func(o operation) string{
	"bitcast_convert": func(o operation) string {
		return when(o.takes("f64") && o.results[0].dtype != "f64", "a TPU refuses a bitcast from float64")
	},
	"dot_general": func(o operation) string {
		return when(o.takes("i64", "ui64"), "a TPU refuses a matmul of 64-bit integers")
	},
	"fft": func(o operation) string {
		return when(o.takes("f64", "complex<f64>"), "a TPU refuses a Fourier transform in double precision")
	},
	"all_reduce": func(o operation) string {
		return when(o.takes("complex<f32>", "complex<f64>"), "a TPU may refuse an all-reduce of complex numbers")
	},
	"custom_call": func(o operation) string {
		return when(strings.Contains(o.text, "api_version = 4"), "a TPU has no handler for this custom call")
	},
	"logistic": func(operation) string { return "before TPU 8, logistic is less accurate than 1 / (1 + exp(-x))" },
	"gather": func(o operation) string {
		return when(!slicing.MatchString(o.text) && o.operands[0].elements <= mostComparedPlaces, "a gather of single elements from a short array is slower than comparing")
	},
	"scatter": func(o operation) string {
		return when(!slicing.MatchString(o.text) && o.operands[0].elements <= mostComparedPlaces, "a scatter of single elements into a short array is slower than comparing")
	},
	"dynamic_slice": func(o operation) string {
		isConstant := len(o.isFrom) > 1 && !slices.ContainsFunc(o.isFrom[1:], func(name string) bool { return name != "constant" })
		return when(isConstant, "a dynamic_slice with constant starts is slower than a slice")
	},
}

func when(isFound bool, finding string) string {
	if !isFound {
		return ""
	}
	return finding
}

var (
	opening    = regexp.MustCompile(`^\s*(?:(%[\w#]+)[^=]* = )?"?(?:stablehlo|chlo)\.(\w+)"?(.*)`)
	valueName  = regexp.MustCompile(`%[\w#]+`)
	tensorType = regexp.MustCompile(`tensor<((?:\d+x)*)(complex<\w+>|\w+)>`)
	location   = regexp.MustCompile(` loc\("(.*)"\)$`)
)

// CheckForTPU lists what a TPU would refuse in a module of StableHLO, or would run badly. Each finding begins with the op
// that it came from.
func CheckForTPU(module string, tuplesArguments bool) (findings []string) {
	// An operation with regions stays open until the line that closes the last of them, which has its types.
	var open []operation
	madeBy := map[string]string{}
	for line := range strings.Lines(module) {
		line = strings.TrimSpace(line)
		var o operation
		switch parts := opening.FindStringSubmatch(line); {
		case strings.Contains(line, "@main("):
			if count := len(valueName.FindAllString(line, -1)); count > mostTPUArguments && !tuplesArguments {
				findings = append(findings, fmt.Sprintf("main: %d arguments are too many for a TPU, unless they are in a tuple", count))
			}
			continue
		case parts != nil:
			o, madeBy[parts[1]] = operation{name: parts[2], text: parts[3]}, parts[2]
			for _, operand := range valueName.FindAllString(o.text, -1) {
				o.isFrom = append(o.isFrom, madeBy[operand])
			}
			if strings.HasSuffix(line, "({") {
				open = append(open, o)
				continue
			}
		case strings.HasPrefix(line, "})") && len(open) > 0:
			o, open = open[len(open)-1], open[:len(open)-1]
			o.text += line
		}
		if check := tpuChecks[o.name]; check != nil && o.readTypes() {
			if finding := check(o); finding != "" && !slices.Contains(findings, o.origin+": "+finding) {
				findings = append(findings, o.origin+": "+finding)
			}
		}
	}
	return findings
}

// readTypes reports whether the operation has any. In the short form of MLIR, one type may stand for all.
func (o *operation) readTypes() bool {
	o.origin = "stablehlo." + o.name
	if named := location.FindStringSubmatch(o.text); named != nil {
		o.origin, o.text = named[1], strings.TrimSuffix(o.text, named[0])
	}
	from, to, _ := strings.Cut(o.text[strings.LastIndex(o.text, " : ")+1:], "->")
	o.operands, o.results = shapesIn(from), shapesIn(cmp.Or(to, from))
	return len(o.operands) > 0 && len(o.results) > 0
}

func shapesIn(text string) (shapes []shape) {
	for _, parts := range tensorType.FindAllStringSubmatch(text, -1) {
		s := shape{parts[2], 1}
		for _, digits := range strings.FieldsFunc(parts[1], func(r rune) bool { return r == 'x' }) {
			size, _ := strconv.Atoi(digits)
			s.elements *= size
		}
		shapes = append(shapes, s)
	}
	return shapes
}
