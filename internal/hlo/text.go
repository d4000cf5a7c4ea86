package hlo

import (
	"fmt"
	"strconv"
	"strings"
)

// Module renders f as the main function of a StableHLO module. donated maps a parameter to the
// result that reuses its memory. Plugins abort on some bad aliases, so these are checked here.
func (f *Func) Module(donated map[int]int) (string, error) {
	params, results := f.Params(), f.Results()
	taken := map[int]bool{}
	for param, result := range donated {
		if param >= len(params) || result >= len(results) || taken[result] || !params[param].Equal(results[result]) {
			return "", fmt.Errorf("parameter %d cannot be donated to result %d", param, result)
		}
		taken[result] = true
	}
	var w strings.Builder
	names := f.names("%v")
	w.WriteString("module @torchtpu {\nfunc.func public @main(")
	w.WriteString(join(Range(0, len(params)), func(i int) string {
		text := names[f.params[i]] + ": " + params[i].String()
		if result, ok := donated[i]; ok {
			text += fmt.Sprintf(" {tf.aliasing_output = %d : i32}", result)
		}
		return text
	}))
	fmt.Fprintf(&w, ") -> (%s) {\n", join(results, Type.String))
	f.writeBody(&w, names, "func.return")
	w.WriteString("}\n}\n")
	return w.String(), nil
}

var stringEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\0D`, "\v", `\0B`, "\f", `\0C`, "\x00", `\00`)

func (f *Func) names(prefix string) []string {
	names := make([]string, len(f.instrs))
	for id := range names {
		names[id] = prefix + strconv.Itoa(id)
	}
	return names
}

func (f *Func) writeBody(w *strings.Builder, names []string, terminator string) {
	list := func(ids []int) string { return strings.Join(Pick(names, ids), ", ") }
	for id := range f.instrs {
		in := &f.instrs[id]
		if in.prim == parameterOp || in.prim == resultOp {
			continue
		}
		results, operands := f.resultIDs(id), in.operands
		if in.prim == sizeOp {
			operands = nil
		}
		fmt.Fprintf(w, "  %s = %q(%s)", list(results), in.prim.name, list(operands))
		if len(in.regions) > 0 {
			fmt.Fprintf(w, " (%s)", join(in.regions, func(region *Func) string { return region.regionText(names[id] + "_") }))
		}
		if in.prim.attributes != nil {
			fmt.Fprintf(w, " {%s}", in.prim.attributes(f, in))
		}
		fmt.Fprintf(w, " : (%s) -> (%s)", join(f.types(operands), Type.String), join(f.types(results), Type.String))
		if in.origin != "" {
			w.WriteString(` loc("` + stringEscapes.Replace(in.origin) + `")`)
		}
		w.WriteString("\n")
	}
	fmt.Fprintf(w, "  %q(%s) : (%s) -> ()\n", terminator, list(f.results), join(f.Results(), Type.String))
}

func (f *Func) regionText(prefix string) string {
	var w strings.Builder
	names := f.names(prefix)
	fmt.Fprintf(&w, "{\n  ^bb0(%s):\n", join(f.params, func(id int) string { return names[id] + ": " + f.instrs[id].typ.String() }))
	f.writeBody(&w, names, "stablehlo.return")
	return w.String() + "  }"
}

func join[T any](items []T, render func(T) string) string {
	parts := make([]string, len(items))
	for i, item := range items {
		parts[i] = render(item)
	}
	return strings.Join(parts, ", ")
}

func bracketed(items []int) string { return "[" + join(items, strconv.Itoa) + "]" }

func array(items []int) string {
	if len(items) == 0 {
		return "array<i64>"
	}
	return "array<i64: " + join(items, strconv.Itoa) + ">"
}

// arrays renders an instruction's integer lists under the given attribute names.
func arrays(names ...string) func(*Func, *instr) string {
	return func(_ *Func, in *instr) string {
		return join(Range(0, len(names)), func(i int) string { return names[i] + " = " + array(in.ints[i]) })
	}
}

// axis renders an instruction's one dimension under the given attribute name.
func axis(name string) func(*Func, *instr) string {
	return func(_ *Func, in *instr) string { return fmt.Sprintf("%s = %d : i64", name, in.ints[0][0]) }
}

// verbatim is for instructions whose text is their attributes.
func verbatim(_ *Func, in *instr) string { return in.text }

func paddingPairs(low, high []int) string {
	pairs := join(Range(0, len(low)), func(i int) string { return bracketed([]int{low[i], high[i]}) })
	return fmt.Sprintf("dense<[%s]> : tensor<%dx2xi64>", pairs, len(low))
}
