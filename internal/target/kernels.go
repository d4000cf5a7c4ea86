package target

import (
	"maps"

	"torchtpu-go/internal/hlo"
)

// Kernels holds the replacement for each composite that has one, by the composite's name. A replacement may decline, by
// returning nil. The composite's body then runs.
type Kernels map[string]hlo.Rewrite

// With returns a table in which the preferred kernels are tried first. What they decline keeps the kernel that it had.
func (k Kernels) With(preferred Kernels) Kernels {
	joined := Kernels{}
	maps.Copy(joined, k)
	for name, kernel := range preferred {
		joined[name] = func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
			if results := kernel(in, operands); results != nil {
				return results
			}
			return k.Replace(in, operands)
		}
	}
	return joined
}

// Replace returns what stands for a composite's results, or nil if no kernel takes it.
func (k Kernels) Replace(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if kernel := k[in.Name()]; kernel != nil {
		return kernel(in, operands)
	}
	return nil
}

// withKernels replaces the composites that the target has kernels for, within other composites too.
func (t Target) withKernels(f *hlo.Func) *hlo.Func {
	kernels := t.Kernels.With(t.JAXKernels)
	var choose hlo.Rewrite
	choose = func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
		if !in.IsComposite() {
			return nil
		}
		if results := kernels.Replace(in, operands); results != nil {
			return results
		}
		return in.Body(operands, choose)
	}
	return f.Rewritten(choose)
}
