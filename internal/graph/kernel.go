// Package graph records kernels as they are called, and cuts the record into programs.
//
// Recording is single-threaded: callers hold one lock. Only a Launch, with its Cells and its
// Program, crosses to other goroutines.
package graph

import (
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
	// Rules names what built the kernel. It is no part of a key.
	Rules  []string
	params []hlo.Type
	id     hlo.Fingerprint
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
	f := b.Finish(append(outputs[:len(outputs):len(outputs)], b.failures...)...)
	return &Kernel{
		Func: f, Roles: b.roles, Outputs: f.Results()[:len(outputs)], Checks: b.checks,
		params: f.Params(), id: f.Fingerprint(),
	}
}
