package aten

import (
	"slices"

	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// Item returns one tensor of a list argument.
func (c *Call) Item(name string, index int) hlo.Value {
	c.Require(index < len(c.args.Get(name).Items), "the list %s is too short", name)
	return c.load(Place{c.position(name), index})
}

// UpdateItem writes a value to one tensor of a list argument. Item returns the new value from then on.
// Each tensor may be written once.
func (c *Call) UpdateItem(name string, index int, value hlo.Value) {
	place := Place{c.position(name), index}
	if !c.args.Op.Params[place.Arg].Written {
		decline("only its in-place form has a rule")
	}
	v := &c.args.In(place).View
	c.Require(slices.Equal(v.Sizes, value.Dims()) && !v.Repeats(), "a tensor of %s cannot hold its new value", name)
	c.loaded[place] = value.Convert(v.DType)
	c.template.Outputs = append(c.template.Outputs, Output{Type: v.Type(), Into: &place})
}

// Kernel finishes the kernel. The items that the rule updated come before its other outputs.
func (c *Call) Kernel(outputs ...hlo.Value) *graph.Kernel {
	var items []hlo.Value
	for _, output := range c.template.Outputs {
		if output.Into != nil && output.Into.Item >= 0 && output.IsComputed() {
			items = append(items, c.loaded[*output.Into])
		}
	}
	return c.KernelBuilder.Kernel(append(items, outputs...)...)
}
