package canon

import (
	"encoding/binary"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"unsafe"
)

// layout says where the leaves of a type lie in memory. Each op makes a key, so reflection is used once
// for each type, and never for a value.
//
// An encoding has the number and the content of each leaf that is not zero, and then a zero byte.
type layout struct {
	leaves []leaf
	size   uintptr
}

// leaf is a field that is no struct, or a whole value of such a type.
type leaf struct {
	form   form
	offset uintptr
	// inner is the layout of a list's items, of a pointer's target, or of a map's values.
	inner *layout
	// typ is the type of a map or of an array of bytes.
	typ reflect.Type
}

type form uint8

const (
	bits8 form = iota
	bits32
	bits64
	byteArray
	text
	ints
	list
	pointer
	table
)

// layouts remembers the layouts that it has begun, since a type may contain itself.
type layouts map[reflect.Type]*layout

func (known layouts) layoutOf(t reflect.Type) *layout {
	if known[t] == nil {
		p := &layout{size: t.Size()}
		known[t] = p
		p.leaves = known.leavesOf(t, 0)
		if len(p.leaves) > math.MaxUint8 {
			panic(fmt.Sprintf("canon: %v has too many fields", t))
		}
	}
	return known[t]
}

func (known layouts) leavesOf(t reflect.Type, offset uintptr) (leaves []leaf) {
	l := leaf{offset: offset, typ: t}
	switch kind := t.Kind(); {
	case kind == reflect.Struct:
		for i := range t.NumField() {
			if field := t.Field(i); field.Tag.Get("key") == "" {
				leaves = append(leaves, known.leavesOf(field.Type, offset+field.Offset)...)
			}
		}
		return leaves
	case kind >= reflect.Bool && kind <= reflect.Float64 && t.Size() != 2:
		l.form = map[uintptr]form{1: bits8, 4: bits32, 8: bits64}[t.Size()]
	case kind == reflect.Array && t.Elem().Kind() == reflect.Uint8:
		l.form = byteArray
	case kind == reflect.String:
		l.form = text
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Int:
		l.form = ints
	case kind == reflect.Slice:
		l.form, l.inner = list, known.layoutOf(t.Elem())
	case kind == reflect.Pointer:
		l.form, l.inner = pointer, known.layoutOfTarget(t.Elem())
	case kind == reflect.Map && t.Key().Kind() == reflect.String:
		l.form, l.inner = table, known.layoutOf(t.Elem())
	default:
		panic(fmt.Sprintf("canon: %v has no encoding", t))
	}
	return []leaf{l}
}

func (known layouts) layoutOfTarget(t reflect.Type) *layout {
	for i := 0; t.Kind() == reflect.Struct && i < t.NumField(); i++ {
		if field := t.Field(i); field.Tag.Get("key") == "id" {
			return &layout{leaves: known.leavesOf(field.Type, field.Offset)}
		}
	}
	return known.layoutOf(t)
}

func (p *layout) append(data []byte, value unsafe.Pointer) []byte {
	for i := range p.leaves {
		l := &p.leaves[i]
		at, number := unsafe.Add(value, l.offset), byte(i+1)
		switch l.form {
		case bits8:
			data = appendUnlessZero(data, number, uint64(*(*uint8)(at)))
		case bits32:
			data = appendUnlessZero(data, number, uint64(*(*uint32)(at)))
		case bits64:
			data = appendUnlessZero(data, number, *(*uint64)(at))
		case byteArray:
			data = append(append(data, number), unsafe.Slice((*byte)(at), l.typ.Size())...)
		case text:
			chars := *(*string)(at)
			data = append(appendUnlessZero(data, number, uint64(len(chars))), chars...)
		case ints:
			items := *(*[]int)(at)
			data = appendUnlessZero(data, number, uint64(len(items)))
			for _, item := range items {
				data = binary.AppendUvarint(data, uint64(item))
			}
		case list:
			// Every slice has the same header, whatever its items are.
			items := *(*[]struct{})(at)
			data = appendUnlessZero(data, number, uint64(len(items)))
			for j := range uintptr(len(items)) {
				data = l.inner.append(data, unsafe.Add(unsafe.Pointer(unsafe.SliceData(items)), j*l.inner.size))
			}
		case pointer:
			if target := *(*unsafe.Pointer)(at); target != nil {
				data = l.inner.append(append(data, number), target)
			}
		case table:
			data = l.appendTable(data, number, reflect.NewAt(l.typ, at).Elem())
		}
	}
	return append(data, 0)
}

func appendUnlessZero(data []byte, number byte, content uint64) []byte {
	if content == 0 {
		return data
	}
	return binary.AppendUvarint(append(data, number), content)
}

func (l *leaf) appendTable(data []byte, number byte, entries reflect.Value) []byte {
	data = appendUnlessZero(data, number, uint64(entries.Len()))
	names := entries.MapKeys()
	slices.SortFunc(names, func(a, b reflect.Value) int { return strings.Compare(a.String(), b.String()) })
	for _, name := range names {
		value := reflect.New(l.typ.Elem())
		value.Elem().Set(entries.MapIndex(name))
		data = append(binary.AppendUvarint(data, uint64(name.Len())), name.String()...)
		data = l.inner.append(data, value.UnsafePointer())
	}
	return data
}
