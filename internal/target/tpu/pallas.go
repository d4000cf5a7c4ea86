package tpu

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/tpus"
)

// Pallas says how a target gets JAX's kernels for a TPU.
type Pallas struct {
	Chip *tpus.Generation
	// Export is given a request while a program is lowered. If it is nil, each kernel is a call with no code, which
	// only the cost model can read.
	Export func(jax.Request) (module string, err error)
	// TakesAll also gives the kernels the calls that are too small to gain.
	TakesAll bool

	platform string
}

// WithPallas returns a target that prefers JAX's kernels. Any backend can run the result, since JAX interprets a kernel
// for a platform that is no TPU.
func WithPallas(t target.Target, p Pallas) target.Target {
	p.platform = t.JAXPlatform
	t.JAXKernels = target.Kernels{
		hlo.AttentionName: p.splash, hlo.AttentionBackwardName: p.splash, hlo.GroupedMatMulName: p.megablox, hlo.GroupedSumsName: p.megablox,
		hlo.PagedAttentionName: p.raggedPaged,
	}
	return t
}

// A tile's sides are multiples of the vector unit's lanes.
const lanes = 128

func roundedUp(size, multiple int) int { return (size + multiple - 1) / multiple * multiple }

// kernelCall is a call of a function in _torchtpu_jax/kernels.py, which holds one Pallas kernel.
type kernelCall struct {
	function  string
	options   map[string]any
	precision hlo.Precision
	arguments []hlo.Value
	results   []hlo.Type
	// spilled holds what the kernel itself writes, where the function gives less than that.
	spilled []hlo.Type
	cost    kernelCost
}

// kernelCost tells XLA how much can overlap a kernel, and tells the cost model its time.
type kernelCost struct {
	// flops is what the matrix unit is busy for, and neededFLOPs leaves out padding, hidden scores and recomputation.
	flops, neededFLOPs float64
	// scores counts the elements of a softmax.
	scores float64
	// unreadBytes is the part of its arguments that the kernel leaves alone.
	unreadBytes int
}

// matrixFLOPs returns what the matrix unit is busy for, for each element of the result of a matmul with one short side.
func (p Pallas) matrixFLOPs(side int, dtype hlo.DType, precision hlo.Precision) float64 {
	passes := 1
	// Mosaic has no precision between one pass and six.
	if dtype == hlo.Float32 && precision != hlo.Default {
		passes = 6
	}
	return float64(2 * passes * roundedUp(side, p.Chip.MatrixUnit))
}

func (p Pallas) call(c kernelCall) []hlo.Value {
	module := c.withoutCode()
	if p.Export != nil {
		var err error
		module, err = p.Export(jax.Request{
			Function: c.function, Platform: p.platform, Chip: jax.ChipOf(p.Chip), Arguments: jax.ArraysOf(c.arguments), Options: c.options,
			KeepsFloat32: c.arguments[0].DType() == hlo.Float32 && c.precision != hlo.Default,
		})
		if err != nil {
			panic(fault.New(fault.Runtime, "%v", err))
		}
	}
	return c.arguments[0].Builder().Imported(c.withCost(module), c.results, c.arguments...)
}

// A kernel's settings are JSON within a string, in which a quote is written \22.
const kernelSettings = `backend_config = "{\22custom_call_config\22: {`

var givenEstimate = regexp.MustCompile(`\\22cost_estimate\\22: \{[^}]*\}, `)

// withCost puts our estimate in the place of any that JAX gives. That of megablox takes every tile to be full.
func (c kernelCall) withCost(module string) string {
	bytes := -c.cost.unreadBytes
	for _, t := range slices.Concat(hlo.TypesOf(c.arguments), c.results, c.spilled) {
		bytes += t.Bytes()
	}
	estimate := fmt.Sprintf(`needed_flops = %.0f : i64, %s\22cost_estimate\22: {\22bytes_accessed\22: %d, \22flops\22: %.0f, \22transcendentals\22: %.0f}, `,
		c.cost.neededFLOPs, kernelSettings, bytes, c.cost.flops, c.cost.scores)
	return strings.Replace(givenEstimate.ReplaceAllString(module, ""), kernelSettings, estimate, 1)
}

// withoutCode returns a module with the kernel's operands and results, and nothing that could be compiled.
func (c kernelCall) withoutCode() string {
	list := func(count int, item func(i int) string) string {
		items := make([]string, count)
		for i := range items {
			items[i] = item(i)
		}
		return strings.Join(items, ", ")
	}
	types := func(all []hlo.Type) string { return list(len(all), func(i int) string { return all[i].String() }) }
	arguments, written := hlo.TypesOf(c.arguments), slices.Concat(c.results, c.spilled)
	return fmt.Sprintf(`module @%s {
  func.func public @main(%s) -> (%s) {
    %%0:%d = stablehlo.custom_call @tpu_custom_call(%s) {%s\22body\22: \22\22}}"} : (%s) -> (%s)
    return %s : %[3]s
  }
}`, c.function, list(len(arguments), func(i int) string { return fmt.Sprintf("%%arg%d: %v", i, arguments[i]) }), types(c.results),
		len(written), list(len(arguments), func(i int) string { return fmt.Sprint("%arg", i) }), kernelSettings, types(arguments), types(written),
		list(len(c.results), func(i int) string { return fmt.Sprint("%0#", i) }))
}

// hasKernelDType reports whether the kernels take an array.
func hasKernelDType(x hlo.Value) bool {
	return (x.DType() == hlo.Float32 || x.DType() == hlo.BFloat16) && !x.IsEmpty()
}
