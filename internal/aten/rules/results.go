package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// allNarrowed rounds each of a rule's results back, as aten.Register does for a single one.
func allNarrowed(c *aten.Call, results ...hlo.Value) []hlo.Value {
	for i, x := range results {
		results[i] = c.Narrowed(x)
	}
	return results
}

// wanted rounds the gradients that output_mask asks for, and leaves the others undefined.
func wanted(c *aten.Call, gradients ...hlo.Value) []hlo.Value {
	for i, asked := range c.Ints("output_mask") {
		gradients[i] = c.Narrowed(gradients[i])
		if asked == 0 {
			gradients[i] = hlo.Value{}
		}
	}
	return gradients
}
