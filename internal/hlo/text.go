package hlo

import (
	"fmt"
	"reflect"
	"strconv"
	"strings"
)

// Module renders f as the main function of a StableHLO module. donated maps a parameter to the
// result that reuses its memory. Plugins abort on some bad aliases, so these are checked here. Any
// composites that are left are rendered as their bodies.
func (f *Func) Module(donated map[int]int) (string, error) {
	if f.HasComposites() {
		f = f.Inlined()
	}
	params, results := f.Params(), f.Results()
	taken := map[int]bool{}
	for param, result := range donated {
		if param >= len(params) || result >= len(results) || taken[result] || !params[param].Equal(results[result]) {
			return "", fmt.Errorf("parameter %d cannot be donated to result %d", param, result)
		}
		taken[result] = true
	}
	var m module
	var w strings.Builder
	w.WriteString("module @torchtpu {\n")
	m.writeFunction(&w, "public @main", f, donated)
	// Writing a function may add those that it calls.
	for i := 0; i < len(m.callees); i++ {
		m.writeFunction(&w, "private "+m.callees[i].symbol, m.callees[i].Func, nil)
	}
	w.WriteString(m.imported.String() + "}\n")
	return w.String(), nil
}

// module holds the functions that the text so far has called.
type module struct {
	callees []callee
	// imported holds the text of those from other modules.
	imported strings.Builder
}

type callee struct {
	*Func
	symbol string
}

// symbolOf gives equal functions one symbol, and others their own even if they have one name.
func (m *module) symbolOf(name string, f *Func) string {
	for _, known := range m.callees {
		if reflect.DeepEqual(known.Func, f) {
			return known.symbol
		}
	}
	m.callees = append(m.callees, callee{f, "@" + quoted(fmt.Sprint(name, "_", len(m.callees)))})
	return m.callees[len(m.callees)-1].symbol
}

func (m *module) writeFunction(w *strings.Builder, declaration string, f *Func, donated map[int]int) {
	names, types := f.names("%v"), f.Params()
	params := join(Range(0, len(types)), func(i int) string {
		text := names[f.params[i]] + ": " + types[i].String()
		if result, ok := donated[i]; ok {
			text += fmt.Sprintf(" {tf.aliasing_output = %d : i32}", result)
		}
		return text
	})
	fmt.Fprintf(w, "func.func %s(%s) -> (%s) {\n", declaration, params, join(f.Results(), Type.String))
	m.writeBody(w, f, names, "func.return")
	w.WriteString("}\n")
}

func quoted(text string) string { return `"` + stringEscapes.Replace(text) + `"` }

var stringEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\0D`, "\v", `\0B`, "\f", `\0C`, "\x00", `\00`)

func (f *Func) names(prefix string) []string {
	names := make([]string, len(f.instrs))
	for id := range names {
		names[id] = prefix + strconv.Itoa(id)
	}
	return names
}

func (m *module) writeBody(w *strings.Builder, f *Func, names []string, terminator string) {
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
		if len(in.regions) > 0 && in.prim != callOp {
			fmt.Fprintf(w, " (%s)", join(in.regions, func(region *Func) string { return m.regionText(region, names[id]+"_") }))
		}
		switch {
		case in.prim == callOp:
			fmt.Fprintf(w, " {callee = %s}", m.symbolOf(in.text, in.regions[0]))
		case in.prim == importedOp:
			fmt.Fprintf(w, " {callee = %s}", m.importFunctions(in.text))
		case in.prim.render != nil:
			fmt.Fprintf(w, " {%s}", in.prim.render(f, in))
		case len(in.attributes) > 0:
			fmt.Fprintf(w, " {%v}", in.attributes)
		}
		fmt.Fprintf(w, " : (%s) -> (%s)", join(f.types(operands), Type.String), join(f.types(results), Type.String))
		if in.origin != "" {
			w.WriteString(" loc(" + quoted(in.origin) + ")")
		}
		w.WriteString("\n")
	}
	fmt.Fprintf(w, "  %q(%s) : (%s) -> ()\n", terminator, list(f.results), join(f.Results(), Type.String))
}

func (m *module) regionText(f *Func, prefix string) string {
	var w strings.Builder
	names := f.names(prefix)
	fmt.Fprintf(&w, "{\n  ^bb0(%s):\n", join(f.params, func(id int) string { return names[id] + ": " + f.instrs[id].typ.String() }))
	m.writeBody(&w, f, names, "stablehlo.return")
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

func paddingPairs(low, high []int) string {
	pairs := join(Range(0, len(low)), func(i int) string { return bracketed([]int{low[i], high[i]}) })
	return fmt.Sprintf("dense<[%s]> : tensor<%dx2xi64>", pairs, len(low))
}
