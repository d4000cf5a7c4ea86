package hlo

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
)

// A function's extents are the numbers in it that follow from the sizes of its arrays: every
// dimension, and such attributes as the start of a slice. All the rest is its structure.

// Fingerprint identifies a function, or its structure, by content.
type Fingerprint [16]byte

// Fingerprint is equal for functions that render to the same text.
func (f *Func) Fingerprint() Fingerprint { return f.digest(true) }

// Structure is equal for functions that differ only in their extents. Sizes of zero and one count
// as structure, since they vanish and broadcast.
func (f *Func) Structure() Fingerprint { return f.digest(false) }

func (f *Func) digest(withExtents bool) Fingerprint {
	sum := sha256.Sum256(f.encode(make([]byte, 0, 64*len(f.instrs)), withExtents))
	return Fingerprint(sum[:])
}

func (f *Func) encode(data []byte, withExtents bool) []byte {
	list := func(items ...int) {
		data = binary.AppendUvarint(data, uint64(len(items)))
		for _, item := range items {
			data = binary.AppendVarint(data, int64(item))
		}
	}
	list(len(f.instrs))
	for _, in := range f.instrs {
		list(len(in.prim.name), len(in.text), len(in.ints), len(in.regions))
		data = append(append(data, in.prim.name...), in.text...)
		if data = in.typ.AppendOutline(data); withExtents {
			list(in.typ.Dims...)
		}
		list(in.operands...)
		for i, items := range in.ints {
			if withExtents || !slices.Contains(in.prim.extents, i) {
				list(items...)
			}
		}
		for _, region := range in.regions {
			data = region.encode(data, withExtents)
		}
	}
	list(f.params...)
	list(f.results...)
	return data
}

// AppendOutline appends the part of a type that is structure.
func (t Type) AppendOutline(data []byte) []byte {
	data = append(data, byte(t.DType), byte(len(t.Dims)))
	for _, size := range t.Dims {
		data = append(data, byte(min(size, 2)))
	}
	return data
}

// Extents lists a function's extents, in an order that depends only on its structure.
type Extents struct {
	Values []int
	// IsSize is false for an attribute.
	IsSize []bool
	// starts holds the place of each instruction's dimensions. Its attributes and regions follow them.
	starts []int
}

func (f *Func) Extents() Extents {
	e := Extents{starts: make([]int, len(f.instrs))}
	add := func(values []int, isSize bool) {
		for _, value := range values {
			e.Values, e.IsSize = append(e.Values, value), append(e.IsSize, isSize)
		}
	}
	for id, in := range f.instrs {
		e.starts[id] = len(e.Values)
		add(in.typ.Dims, true)
		for _, list := range in.prim.extents {
			add(in.ints[list], false)
		}
		for _, region := range in.regions {
			if inner := region.Extents(); len(inner.Values) > 0 {
				e.Values, e.IsSize = append(e.Values, inner.Values...), append(e.IsSize, inner.IsSize...)
			}
		}
	}
	return e
}

// ParamExtent returns the place among f's extents of one dimension of a parameter.
func (f *Func) ParamExtent(e *Extents, param, dim int) int { return e.starts[f.params[param]] + dim }

// Append says that a result is a parameter, with more joined on along a dimension.
type Append struct{ Param, Result, Dim int }

func (f *Func) Appends() (appends []Append) {
	for result, id := range f.results {
		if in := &f.instrs[id]; in.prim == concatOp {
			if param := slices.Index(f.params, in.operands[0]); param >= 0 {
				appends = append(appends, Append{param, result, in.ints[0][0]})
			}
		}
	}
	return appends
}

// ResultExtent is ParamExtent for a result.
func (f *Func) ResultExtent(e *Extents, result, dim int) int {
	return e.starts[f.results[result]] + dim
}
