package aten

import "torchtpu-go/internal/hlo"

// ownRules serve the ops that the package itself defines.
var ownRules = map[string]*Rule{
	"torchtpu::optimization_barrier": {names: []string{}, build: func(c *Call) []hlo.Value { return hlo.Barrier(c.Tensors("inputs")...) }},
}
