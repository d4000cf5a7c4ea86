// Package graph records kernels as they are called, and cuts the record into programs.
//
// Recording is single-threaded: callers hold one lock. Only a Launch, with its Cells and its
// Program, crosses to other goroutines.
package graph

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"torchtpu-go/internal/canon"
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

// Label says what built a kernel. Its name also reaches a program's text, for profilers.
type Label struct {
	Name  string
	Rules []string
}

// Kernel is the function for one signature of one op. It must not be changed once it is built.
type Kernel struct {
	Label
	// Func returns the outputs, and then for each check a Bool scalar that is true if it failed.
	Func    *hlo.Func
	Roles   []Role
	Outputs []hlo.Type
	Checks  []Check
	Params  []hlo.Type
	// Restored lists the outputs that are an operand, unchanged, whenever one of the kernel's checks fails.
	Restored []int
	// Appends lists the outputs that begin with an operand, and so may take its memory.
	Appends []hlo.Append
	// Collective is set if other ranks run the kernel too. It is each rank's own. An executable
	// depends only on its devices, which a program's key holds.
	Collective Collective `key:"-"`

	numberBytes []int
	// fused counts the kernels of the trace that this one was made from, if any.
	fused int
	// recipe tells the links of a chain apart, and is the same at any sizes. So each is padded by its own history.
	recipe uint64
	// likeness hashes the name and the parameters' types. Cuts depend on it and not on the key, so that they
	// stay where they are when the IR's encoding changes.
	likeness uint64
	// form is the same with the sizes left out, for cuts that must not move when sizes change.
	form uint64
	// kind is form with each type of parameter taken once, so that it does not tell the lengths of lists apart.
	kind uint64 `key:"-"`
	// patches says that the kernel writes to a part of an operand. Like kind, it follows from the rest.
	patches bool         `key:"-"`
	id      canon.Digest `key:"id"`
	// bounder follows from Func. It is nil for most kernels, which compute no integers and check nothing.
	bounder *hlo.Bounder `key:"-"`
	// shapes follows from Func, and is found when it is first needed.
	shapes *shapes `key:"-"`
	// erased is the kernel's outline, which is also found when it is first needed.
	erased *Kernel `key:"-"`
}

type shapes struct {
	structure canon.Digest
	extents   hlo.Extents
}

const viewName = "a view"

var (
	kernels   canon.Encoder[Kernel]
	functions canon.Encoder[hlo.Func]
)

// sealed derives the rest of a kernel from its function, roles and checks.
func (k Kernel) sealed() *Kernel {
	results := k.Func.Results()
	k.Outputs, k.Params, k.numberBytes, k.shapes = results[:len(results)-len(k.Checks)], k.Func.Params(), nil, nil
	// Only where operands come first is a parameter's place also that of its operand.
	k.Appends = slices.DeleteFunc(k.Func.Appends(), func(a hlo.Append) bool { return slices.Max(k.Roles[:a.Param+1]) != Operand })
	for i, role := range k.Roles {
		if role == Number || role == RandomKey {
			k.numberBytes = append(k.numberBytes, k.Params[i].Bytes())
		}
	}
	k.likeness = NewOpKind(fmt.Sprint(k.Name, k.Params), false, false).hash
	k.form = NewOpKind(fmt.Sprint(k.Name, outlines(k.Params)), false, false).hash
	k.kind = NewOpKind(fmt.Sprint(k.Name, slices.CompactFunc(outlines(k.Params), hlo.Type.Equal)), false, false).hash
	k.patches, k.erased = len(k.Outputs) > 0 && k.Func.WritesPartOfParam(), nil
	k.id, k.bounder = kernels.Sum(&k), bounderOf(&k)
	return &k
}

// Equal reports whether two kernels have the same key.
func (k *Kernel) Equal(other *Kernel) bool { return k.id == other.id }

// Matches compares two kernels field by field, and so does not rely on their keys. Either may be nil.
func (k *Kernel) Matches(other *Kernel) bool {
	if k == nil || other == nil {
		return k == other
	}
	left, right := *k, *other
	left.shapes, right.shapes, left.erased, right.erased = nil, nil, nil, nil
	return reflect.DeepEqual(&left, &right)
}

// isNeeded reports whether the kernel must run even if nothing uses its results.
func (k *Kernel) isNeeded() bool { return len(k.Checks) > 0 || k.Collective != nil }

// Kind is equal for the kernels of one op on the same dtypes and ranks.
func (k *Kernel) Kind() uint64 { return k.kind }

// IsLarge reports whether the kernel is a program's worth of work by itself.
func (k *Kernel) IsLarge() bool { return k.fused >= minWeight }

// Shapes returns the key of the kernel's structure, and its extents. It needs the recording lock.
func (k *Kernel) Shapes() (canon.Digest, *hlo.Extents) {
	if k.shapes == nil {
		k.shapes = &shapes{functions.Sum(k.Func.Structure()), k.Func.Extents()}
	}
	return k.shapes.structure, &k.shapes.extents
}

// Padded returns the kernel with a padded function in place of its own. The messages of checks may
// hold sizes, so a launch takes those from its exact kernels.
func (k *Kernel) Padded(padded *hlo.Padded) *Kernel {
	other := *k
	other.Func, other.Roles, other.Checks = padded.Func, append(slices.Clip(k.Roles), Sizes), make([]Check, len(k.Checks))
	return other.sealed()
}

// outline returns what a kernel shares with those for the same op at other sizes. A decomposition may
// take other steps for other sizes, so the function and all that follows from it are erased too.
func (k *Kernel) outline() *Kernel {
	if k.erased != nil {
		return k.erased
	}
	erased := *k
	erased.Func, erased.Rules, erased.Checks, erased.Restored, erased.Appends, erased.fused = nil, nil, nil, nil, nil, 0
	erased.Params, erased.Outputs = outlines(k.Params), outlines(k.Outputs)
	erased.likeness = 0
	erased.id = kernels.Sum(&erased)
	k.erased = &erased
	return k.erased
}

func outlines(types []hlo.Type) []hlo.Type {
	erased := make([]hlo.Type, len(types))
	for i, t := range types {
		erased[i] = t.Outline()
	}
	return erased
}

// KernelBuilder builds a Kernel.
type KernelBuilder struct {
	hlo.Builder
	Label      Label
	Collective Collective
	roles      []Role
	checks     []Check
	failures   []hlo.Value
	restored   []int
	fused      int
	recipe     uint64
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

// Restoring returns the value for an output that overwrites an operand, such that the operand stays as
// it was if a check fails. All checks must have been added.
func (b *KernelBuilder) Restoring(output int, next, earlier hlo.Value) hlo.Value {
	if len(b.failures) == 0 {
		return next
	}
	b.restored = append(b.restored, output)
	return next.Unless(hlo.Stack(0, b.failures...).Any(0), earlier)
}

// Kernel finishes the kernel.
func (b *KernelBuilder) Kernel(outputs ...hlo.Value) *Kernel {
	k := Kernel{Label: b.Label, Roles: b.roles, Checks: b.checks, Restored: b.restored, Collective: b.Collective, fused: b.fused, recipe: b.recipe}
	k.Func, k.Name = b.Finish(slices.Concat(outputs, b.failures)...), cmp.Or(k.Name, viewName)
	return k.sealed()
}
