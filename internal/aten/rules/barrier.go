package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.RegisterOwn("torchtpu::optimization_barrier", func(c *aten.Call) []hlo.Value {
		return hlo.Barrier(c.Tensors("inputs")...)
	})
}
