// Package graph records kernels as they are called, and cuts the record into programs.
//
// Recording is single-threaded: callers hold one lock. Only a Launch, with its Cells and its
// Program, crosses to other goroutines.
package graph

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// Role says how a kernel's parameter is supplied.
type Role uint8

const (
	// Operand is a Value.
	Operand Role = iota
	// Number is a 32- or 64-bit scalar that is passed at launch, and is no part of a program's key.
	Number
	// RandomKey is a number of type KeyType that must be drawn anew at each call.
	RandomKey
	// Sizes holds the true sizes, in a padded kernel.
	Sizes
)

// KeyType is the type of a RandomKey.
var KeyType = hlo.Type{DType: hlo.Uint32, Dims: []int{2}}

// Check is a condition on data, such as an index being in range, that a launch reports if it fails.
type Check = fault.Error

// Kernel is the function for one signature of one op.
type Kernel struct {
	// Func returns the outputs, and then for each check a Bool scalar that is true if it failed.
	Func    *hlo.Func
	Roles   []Role
	Outputs []hlo.Type
	Checks  []Check
	// Name and Rules say what built the kernel. They are no part of a key.
	Name   string
	Rules  []string
	Params []hlo.Type
	// Appends lists the outputs that begin with an operand, and so may take its memory.
	Appends []hlo.Append
	// Collective is set if other ranks run the kernel too.
	Collective Collective

	id          hlo.Fingerprint
	numberBytes []int
	// fused counts the kernels of the trace that this one was made from, if any.
	fused int
	// structure and extents are found when they are first needed.
	structure hlo.Fingerprint
	extents   *hlo.Extents
}

const viewName = "a view"

func newKernel(f *hlo.Func, roles []Role, checks []Check) *Kernel {
	results := f.Results()
	k := &Kernel{Func: f, Roles: roles, Outputs: results[:len(results)-len(checks)], Checks: checks, Name: viewName, Params: f.Params(), id: f.Fingerprint()}
	// Only where operands come first is a parameter's place also that of its operand.
	k.Appends = slices.DeleteFunc(f.Appends(), func(a hlo.Append) bool { return slices.Max(roles[:a.Param+1]) != Operand })
	for i, role := range roles {
		if role == Number || role == RandomKey {
			k.numberBytes = append(k.numberBytes, k.Params[i].Bytes())
		}
	}
	return k
}

// Equal reports whether two kernels compute the same.
func (k *Kernel) Equal(other *Kernel) bool { return k.id == other.id }

// IsLarge reports whether the kernel is a program's worth of work by itself.
func (k *Kernel) IsLarge() bool { return k.fused >= minWeight }

// Shapes returns the kernel's structure and extents. It needs the recording lock.
func (k *Kernel) Shapes() (hlo.Fingerprint, *hlo.Extents) {
	if k.extents == nil {
		extents := k.Func.Extents()
		k.structure, k.extents = k.Func.Structure(), &extents
	}
	return k.structure, k.extents
}

// Padded returns the kernel with a padded function in place of its own.
func (k *Kernel) Padded(padded *hlo.Padded) *Kernel {
	other := newKernel(padded.Func, append(slices.Clip(k.Roles), Sizes), k.Checks)
	other.Name, other.Rules = k.Name, k.Rules
	return other
}

// KernelBuilder builds a Kernel.
type KernelBuilder struct {
	hlo.Builder
	roles    []Role
	checks   []Check
	failures []hlo.Value
}

// Input adds a parameter.
func (b *KernelBuilder) Input(role Role, t hlo.Type) hlo.Value {
	b.roles = append(b.roles, role)
	return b.Parameter(t)
}

// Check makes a launch report the check if any element of failed is true.
func (b *KernelBuilder) Check(check Check, failed hlo.Value) {
	b.checks, b.failures = append(b.checks, check), append(b.failures, failed.Any(failed.AllDims()...))
}

// Kernel finishes the kernel.
func (b *KernelBuilder) Kernel(outputs ...hlo.Value) *Kernel {
	return newKernel(b.Finish(slices.Concat(outputs, b.failures)...), b.roles, b.checks)
}
