package aten

import "strings"

// HeedsPrecision reports whether the user's precision reaches the rule of an op such as "aten::mm". The matmuls of
// any other rule are only a means to it, as in a factorisation, and keep all their bits.
func HeedsPrecision(name string) bool {
	op := Op{Name: name}
	op.bindRule()
	return op.HeedsPrecision()
}

// HeedsPrecision also holds for an op that calls the user's code.
func (op *Op) HeedsPrecision() bool {
	return op.Rule != nil && op.Rule.IsHeavy() || op.Caller != nil || op.IsGraph()
}

// IsConvolution reports whether an op takes the precision of convolutions, and not that of matmuls.
func IsConvolution(name string) bool { return strings.Contains(name, "convolution") }
