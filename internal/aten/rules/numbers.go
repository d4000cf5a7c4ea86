package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// notNegative refuses each call in which a run-time number is negative.
func notNegative(c *aten.Call, name string) {
	c.EachCall(name+" must not be negative", func(a aten.Args) bool { return a.Get(name).AsFloat() >= 0 })
}

// positiveNumber returns a run-time number, and refuses each call in which it is not positive.
func positiveNumber(c *aten.Call, name string, dtype hlo.DType) hlo.Value {
	c.EachCall(name+" must be positive", func(a aten.Args) bool { return a.Get(name).AsFloat() > 0 })
	return c.Scalar(name, dtype)
}
