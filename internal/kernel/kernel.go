// Package kernel owns the small functions that ops are recorded as. A kernel has two identities: its exact key, and
// its outline, which has its sizes erased.
package kernel

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"reflect"
	"slices"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// Role says how a kernel's parameter is supplied.
type Role uint8

const (
	// Operand is an array on the device.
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
	Func            *hlo.Func
	Roles           []Role
	Params, Outputs []hlo.Type
	Checks          []Check
	// NumberBytes holds the size of each Number and RandomKey.
	NumberBytes []int
	// Restored lists the outputs that are an operand, unchanged, whenever one of the kernel's checks fails.
	Restored []int
	// Appends lists the outputs that begin with an operand, and so may take its memory.
	Appends []hlo.Append
	// Aliases lists the other outputs that may.
	Aliases []hlo.Alias
	// IsLarge marks one that has been fused of a program's worth of others. Place tells the links of one chain apart,
	// and is the same at any sizes, so that each is padded by its own history.
	IsLarge bool
	Place   uint64
	// Unfused, if set, is package program's record of the kernels that this one was made of. Func computes the same.
	Unfused any `key:"-"`
	// Collective is set if other ranks run the kernel too. It is each rank's own. An executable
	// depends only on its devices, which a program's key holds.
	Collective Collective `key:"-"`

	// The fields from here on follow from those above, and so are no part of a key.

	// Kind is a short hash of the name and of the parameters' dtypes and ranks.
	Kind uint64 `key:"-"`
	// WritesInPart says that the first output is an operand with some of its elements replaced.
	WritesInPart bool `key:"-"`
	// Bounder is nil for most kernels, which compute no integers and check nothing.
	Bounder *hlo.Bounder `key:"-"`
	id      canon.Digest `key:"id"`
	// These two are found when they are first needed, under the recording lock.
	erased *Erased `key:"-"`
	weight *Weight `key:"-"`
}

// Erased is a kernel with its sizes set apart.
type Erased struct {
	// Outline is shared by the kernels of one op at all sizes. A decomposition may take other steps for
	// other sizes, so it lacks the function and all that follows from that.
	Outline *Kernel
	// Structure is the key of the function without its Extents. One padded function serves all that have the same.
	Structure canon.Digest
	Extents   hlo.Extents
}

const viewName = "a view"

var (
	kernels   canon.Encoder[Kernel]
	functions canon.Encoder[hlo.Func]
)

// sealed derives the rest of a kernel from its function, roles and checks.
func (k Kernel) sealed() *Kernel {
	results := k.Func.Results()
	k.Outputs, k.Params, k.NumberBytes = results[:len(results)-len(k.Checks)], k.Func.Params(), nil
	// Only where operands come first is a parameter's place also that of its operand.
	k.Appends = slices.DeleteFunc(k.Func.Appends(), func(a hlo.Append) bool { return slices.Max(k.Roles[:a.Param+1]) != Operand })
	k.Aliases = slices.DeleteFunc(k.Func.Aliases(), func(a hlo.Alias) bool { return slices.Max(k.Roles[:a.Param+1]) != Operand })
	for i, role := range k.Roles {
		if role == Number || role == RandomKey {
			k.NumberBytes = append(k.NumberBytes, k.Params[i].Bytes())
		}
	}
	k.Kind = Hash(fmt.Sprint(k.Name, Outlines(k.Params)))
	k.WritesInPart = len(k.Outputs) > 0 && k.Func.WritesPartOfParam()
	k.id, k.erased, k.weight, k.Bounder = kernels.Sum(&k), nil, nil, nil
	// Other ranks supply what a collective gives, so nothing is known of its elements.
	if k.Collective == nil {
		k.Bounder = k.Func.Bounder(func(result int, t hlo.Type) bool { return result >= len(k.Outputs) || t.DType.IsInteger() })
	}
	return &k
}

// Equal reports whether two kernels have the same key.
func (k *Kernel) Equal(other *Kernel) bool { return k.id == other.id }

// ShortKey returns the first bytes of the key, for uses in which a collision only costs time.
func (k *Kernel) ShortKey() uint64 { return binary.LittleEndian.Uint64(k.id[:]) }

// Key returns all of it.
func (k *Kernel) Key() []byte { return k.id[:] }

// Matches compares two kernels field by field, and so does not rely on their keys. Either may be nil.
func (k *Kernel) Matches(other *Kernel) bool {
	if k == other || k == nil || other == nil {
		return k == other
	}
	left, right := *k, *other
	left.erased, right.erased, left.Unfused, right.Unfused = nil, nil, nil, nil
	left.weight, right.weight = nil, nil
	return reflect.DeepEqual(&left, &right)
}

// HasEffects reports whether the kernel must run even if nothing uses its results.
func (k *Kernel) HasEffects() bool { return len(k.Checks) > 0 || k.Collective != nil }

// IsView reports whether the kernel reads or writes a view, and is no op's own.
func (k *Kernel) IsView() bool { return k.Name == viewName }

// OnlyMoves reports whether the kernel computes nothing.
func (k *Kernel) OnlyMoves() bool { return k.IsView() || slices.Equal(k.Rules, []string{"copy"}) }

// IsIdentity reports whether the kernel returns its one operand.
func (k *Kernel) IsIdentity() bool {
	for range k.Func.Walk() {
		return false
	}
	return len(k.Outputs) == 1 && slices.Equal(k.Roles, []Role{Operand})
}

// Erased returns the kernel without its sizes. It needs the recording lock.
func (k *Kernel) Erased() *Erased {
	if k.erased == nil {
		outline := *k
		outline.Func, outline.Rules, outline.Checks, outline.Restored, outline.Appends, outline.IsLarge = nil, nil, nil, nil, nil, false
		outline.Params, outline.Outputs = Outlines(k.Params), Outlines(k.Outputs)
		outline.id = kernels.Sum(&outline)
		k.erased = &Erased{&outline, functions.Sum(k.Func.Structure()), k.Func.Extents()}
	}
	return k.erased
}

// Padded returns the kernel with a padded function in place of its own. The messages of checks may
// hold sizes, so a launch takes those from its exact kernels.
func (k *Kernel) Padded(padded *hlo.Padded) *Kernel {
	other := *k
	other.Func, other.Roles, other.Checks = padded.Func, append(slices.Clip(k.Roles), Sizes), make([]Check, len(k.Checks))
	other.Unfused = nil
	return other.sealed()
}

// Outlines returns some types with their sizes erased.
func Outlines(types []hlo.Type) []hlo.Type {
	erased := make([]hlo.Type, len(types))
	for i, t := range types {
		erased[i] = t.Outline()
	}
	return erased
}

// Hash gives the same number for a text in every process.
func Hash(text string) uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hash.Sum64()
}
