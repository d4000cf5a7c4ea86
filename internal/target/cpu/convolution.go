package cpu

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// XLA's CPU backend has a kernel for feature groups in float32 alone. It computes any other grouped convolution as a
// dense one with zeros between the groups, and zero times NaN carries one group's NaN into all. A loop over the groups
// keeps them apart, and does a fraction of the work.
var convolveGroupsApart = target.Rewriting("convolve groups apart", byGroups)

func byGroups(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if in.Name() != "stablehlo.convolution" {
		return nil
	}
	c, t, x, kernel := in.Convolution(), in.Results()[0], operands[0], operands[1]
	groups, divided := c.BatchGroups, 0
	if c.FeatureGroups > 1 && t.DType != hlo.Float32 {
		groups, divided = c.FeatureGroups, 1
	}
	if groups == 1 {
		return nil
	}
	c.FeatureGroups, c.BatchGroups = 1, 1
	b, inputs, outputs := x.Builder(), x.Dim(divided)/groups, kernel.Dim(0)/groups
	return hlo.For(b.Int(hlo.Int32, 0), b.Int(hlo.Int32, groups), []hlo.Value{b.Zeros(t.DType, t.Dims...)}, func(group hlo.Value, y []hlo.Value) []hlo.Value {
		part := x.DynamicNarrow(divided, group.Mul(inputs), inputs).Convolve(kernel.DynamicNarrow(0, group.Mul(outputs), outputs), c)
		return []hlo.Value{y[0].UpdateAlong(1, part, group.Mul(outputs))}
	})
}
