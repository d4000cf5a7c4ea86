package aten

import "torchtpu-go/internal/hlo"

func init() {
	// Autograd's zeros that take no memory. Ours take none either, once XLA has fused them.
	rule("_efficientzerotensor", func(c *Call) hlo.Value { return c.Zeros(c.DType(c.DefaultDType()), c.Ints("size")...) })
}
