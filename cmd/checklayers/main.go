// Command checklayers fails unless the imports of the module's packages point down a list of layers.
// `make lint` runs it. Tests may import what they like.
package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

const module = "torchtpu-go/"

// layers lists the packages from the top down. A package may import only from the layers below its
// own. A name that ends in "/..." stands for all the packages below that folder, and those may also
// import each other.
var layers = [][]string{
	// Only tests use this package, so it is above everything that could import it.
	{"internal/backendtest"},
	{"cmd/..."},
	{"internal/session"},
	{"internal/ops", "internal/plan"},
	{"internal/wire", "internal/explain"},
	{"internal/stream"},
	{"internal/device"},
	{"internal/compile", "internal/outcome", "internal/recompute", "internal/schedule"},
	{"internal/aten/...", "internal/schedule/padding"},
	{"internal/aten"},
	{"internal/tensor", "internal/collective"},
	{"internal/tape"},
	{"internal/program"},
	{"internal/kernel"},
	{"internal/host"},
	{"internal/target/platforms"},
	{"internal/target/cpu", "internal/target/cuda", "internal/target/tpu"},
	{"internal/cache", "internal/cost", "internal/target", "internal/target/strided"},
	{"internal/jax", "internal/onednn"},
	{"internal/hlo"},
	{"internal/pjrt", "internal/optimized", "internal/stablehlo", "internal/tpus"},
	{"internal/dtype", "internal/memo", "internal/canon", "internal/fault", "internal/segment"},
	{"internal/abi"},
}

// place returns the depth of a package's layer, or -1, and the name that puts it there.
func place(pkg string) (depth int, name string) {
	for depth, layer := range layers {
		for _, name := range layer {
			folder, isFolder := strings.CutSuffix(name, "...")
			if pkg == name || isFolder && strings.HasPrefix(pkg, folder) {
				return depth, name
			}
		}
	}
	return -1, ""
}

// violations takes a line for each package, which holds its path and then those that it imports.
func violations(listing string) (found []string) {
	for line := range strings.Lines(listing) {
		paths := slices.DeleteFunc(strings.Fields(line), func(path string) bool { return !strings.HasPrefix(path, module) })
		pkg := strings.TrimPrefix(paths[0], module)
		depth, name := place(pkg)
		if depth < 0 {
			found = append(found, pkg+" is in no layer")
			continue
		}
		for _, path := range paths[1:] {
			imported := strings.TrimPrefix(path, module)
			if other, otherName := place(imported); other >= 0 && other <= depth && otherName != name {
				found = append(found, fmt.Sprintf("%s imports %s, which is not in a lower layer", pkg, imported))
			}
		}
	}
	return found
}

func main() {
	list := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")
	list.Stderr = os.Stderr
	listing, err := list.Output()
	if err != nil {
		fmt.Fprintln(os.Stderr, "go list:", err)
		os.Exit(2)
	}
	if found := violations(string(listing)); found != nil {
		fmt.Fprintf(os.Stderr, "%s\nThe layers are listed in cmd/checklayers/main.go.\n", strings.Join(found, "\n"))
		os.Exit(1)
	}
}
