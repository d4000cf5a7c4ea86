package kernel

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/hlo"
)

// Builder builds a Kernel. Its fields become the kernel's.
type Builder struct {
	hlo.Builder
	Label      Label
	Collective Collective
	IsLarge    bool
	Place      uint64

	roles    []Role
	checks   []Check
	failures []hlo.Value
	restored []int
}

// Input adds a parameter.
func (b *Builder) Input(role Role, t hlo.Type) hlo.Value {
	b.roles = append(b.roles, role)
	return b.Parameter(t)
}

// Check makes a launch report the check if any element of failed is true.
func (b *Builder) Check(check Check, failed hlo.Value) {
	b.checks, b.failures = append(b.checks, check), append(b.failures, failed.Any(failed.AllDims()...))
}

// Restoring returns the value for an output that overwrites an operand, such that the operand stays as
// it was if a check fails. All checks must have been added.
func (b *Builder) Restoring(output int, next, earlier hlo.Value) hlo.Value {
	if len(b.failures) == 0 {
		return next
	}
	b.restored = append(b.restored, output)
	return next.Unless(hlo.Stack(0, b.failures...).Any(0), earlier)
}

// Kernel finishes the kernel. One with no name is a view's.
func (b *Builder) Kernel(outputs ...hlo.Value) *Kernel {
	k := Kernel{Label: b.Label, Roles: b.roles, Checks: b.checks, Restored: b.restored, Collective: b.Collective, IsLarge: b.IsLarge, Place: b.Place}
	k.Func, k.Name = b.Finish(slices.Concat(outputs, b.failures)...), cmp.Or(k.Name, viewName)
	return k.sealed()
}

// Only returns a kernel for some of the outputs, which checks nothing. It takes all of the numbers, and the operands whose places it lists.
func (k *Kernel) Only(outputs []int) (_ *Kernel, operands []int) {
	b := Builder{Label: k.Label, IsLarge: k.IsLarge, Place: k.Place}
	args, isNeeded, place := make([]hlo.Value, len(k.Params)), k.Func.Needs(outputs), 0
	for i, t := range k.Params {
		if k.Roles[i] == Operand && !isNeeded[i] {
			args[i] = b.Zeros(t.DType, t.Dims...)
		} else if args[i] = b.Input(k.Roles[i], t); k.Roles[i] == Operand {
			operands = append(operands, place)
		}
		if k.Roles[i] == Operand {
			place++
		}
	}
	return b.Kernel(hlo.Pick(b.Inline(k.Func, args...), outputs)...), operands
}
