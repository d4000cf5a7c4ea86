package aten

import (
	"math"
	"strings"

	"torchtpu-go/internal/hlo"
)

// Caution says how an op comes by the warnings of PyTorch's CPU kernel. Like its errors, those are not
// worded here: the shim runs that kernel on zeros. So the installed torch decides the text, whether it is
// given only once, and whether deterministic mode makes it an error.
type Caution struct {
	// Picks chooses the calls of which the kernel may warn, or which it may refuse though they can be
	// computed. It is nil if there are none.
	Picks func(Args) bool
	// Longest limits each dimension of the zeros, so that the run costs next to nothing.
	Longest int
	// ResizesQuietly leaves out the usual warning when an out= that has elements is resized.
	ResizesQuietly bool
}

// TrueSizes is the Longest that limits nothing.
const TrueSizes = math.MaxInt64

var cautions = map[string]Caution{}

// Heed registers a caution for each of the space-separated names, whether a rule or a decomposition serves it.
func Heed(names string, caution Caution) {
	for _, name := range strings.Fields(names) {
		if _, known := cautions["aten::"+name]; known {
			panic("aten: two cautions for " + name)
		}
		cautions["aten::"+name] = caution
	}
}

// bindCaution follows bindRule. If a caution picks an item of a _foreach_ op's lists, the rule refuses
// it. PyTorch then calls the plain op for each item, and those calls heed the caution.
func (op *Op) bindCaution() {
	caution := cautions[strings.Replace(op.Family(), foreachPrefix, "", 1)]
	if !strings.Contains(op.Name, foreachPrefix) {
		op.Caution = caution
	} else if op.Foreach && caution.Picks != nil {
		guarded, build := *op.Rule, op.Rule.build
		guarded.build = func(c *Call) []hlo.Value {
			c.EachCall("the CPU may warn of it", func(a Args) bool { return !caution.Picks(a) })
			return build(c)
		}
		op.Rule = &guarded
	}
}
