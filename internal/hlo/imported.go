package hlo

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// ExportedName names the composite for a function that another compiler has exported as a module of StableHLO. Its body
// is the module for the running backend, and its attribute "tpu" the one for a TPU, if there is one.
const ExportedName = "exported"

// ImportedName is the name of an instruction that calls such a module. Nothing is known of what it does.
const ImportedName = "imported"

// It has the module as its text.
var importedOp = &primitive{name: "func.call", form: ImportedName, pad: padOpaque}

// Imported calls the main function of a module, which must be in MLIR's short form, with no locations.
func (b *Builder) Imported(module string, results []Type, operands ...Value) []Value {
	return b.emitMany(instr{prim: importedOp, text: module}, results, operands...)
}

// Exported is Imported, with another module for a TPU. That may be empty. donors holds, for each result, the operand whose
// memory it may take, or -1.
func (b *Builder) Exported(module, forTPU string, results []Type, donors []int, operands ...Value) []Value {
	// A composite needs an operand, and a module need not have one.
	return Composite(ExportedName, Attributes{TextAttribute("tpu", forTPU), IntsAttribute("donors", donors)}, append(operands, b.Zeros(Bool)), func(params []Value) []Value {
		return params[0].b.Imported(module, results, params[:len(operands)]...)
	})
}

// Alias says that a result may take the memory of a parameter.
type Alias struct{ Param, Result int }

// Aliases returns those that exported functions ask for.
func (f *Func) Aliases() (aliases []Alias) {
	for id := range f.instrs {
		if in := &f.instrs[id]; in.prim == compositeOp && in.text == ExportedName {
			for i, donor := range in.attributes.Ints("donors") {
				if donor < 0 {
					continue
				}
				if a := (Alias{slices.Index(f.params, in.operands[donor]), slices.Index(f.results, f.resultIDs(id)[i])}); a.Param >= 0 && a.Result >= 0 {
					aliases = append(aliases, a)
				}
			}
		}
	}
	return aliases
}

var (
	symbol         = regexp.MustCompile(`@("[^"]*"|[\w.$-]+)`)
	declaredSymbol = regexp.MustCompile(`(?m)^\s*(?:func\.func (?:public |private )?|sdy\.mesh )` + symbol.String())
)

// importFunctions adds the functions of a module once, under names of their own, and returns the symbol of its main one.
func (m *module) importFunctions(text string) string {
	digest := sha256.Sum256([]byte(text))
	renamed := func(name string) string { return fmt.Sprintf(`@"linked_%x_%s"`, digest[:8], strings.Trim(name, `"`)) }
	main := renamed("main")
	if strings.Contains(m.imported.String(), main) {
		return main
	}
	isDeclared := map[string]bool{}
	for _, parts := range declaredSymbol.FindAllStringSubmatch(text, -1) {
		isDeclared[parts[1]] = true
	}
	_, body, _ := strings.Cut(text, "\n")
	body = strings.ReplaceAll(body[:max(strings.LastIndex(body, "}"), 0)], "func.func public ", "func.func private ")
	m.imported.WriteString(symbol.ReplaceAllStringFunc(body, func(use string) string {
		if isDeclared[use[1:]] {
			return renamed(use[1:])
		}
		return use
	}))
	return main
}
