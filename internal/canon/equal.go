package canon

import (
	"bytes"
	"reflect"
	"slices"
	"unsafe"
)

// equal reports whether two values would have the same encoding. It visits the same leaves as append.
func (p *layout) equal(left, right unsafe.Pointer) bool {
	for i := range p.leaves {
		l := &p.leaves[i]
		a, b, same := unsafe.Add(left, l.offset), unsafe.Add(right, l.offset), false
		switch l.form {
		case bits8:
			same = *(*uint8)(a) == *(*uint8)(b)
		case bits32:
			same = *(*uint32)(a) == *(*uint32)(b)
		case bits64:
			same = *(*uint64)(a) == *(*uint64)(b)
		case byteArray:
			same = sameBytes(a, b, l.typ.Size())
		case text:
			same = *(*string)(a) == *(*string)(b)
		case ints:
			same = slices.Equal(*(*[]int)(a), *(*[]int)(b))
		case list:
			same = l.inner.equalLists(*(*[]struct{})(a), *(*[]struct{})(b))
		case pointer:
			x, y := *(*unsafe.Pointer)(a), *(*unsafe.Pointer)(b)
			same = x == y || x != nil && y != nil && l.inner.equal(x, y)
		case table:
			same = bytes.Equal(l.appendTable(nil, 1, reflect.NewAt(l.typ, a).Elem()), l.appendTable(nil, 1, reflect.NewAt(l.typ, b).Elem()))
		}
		if !same {
			return false
		}
	}
	return true
}

// equalLists compares two lists whose items have this layout.
func (p *layout) equalLists(left, right []struct{}) bool {
	if len(left) != len(right) {
		return false
	}
	a, b := unsafe.Pointer(unsafe.SliceData(left)), unsafe.Pointer(unsafe.SliceData(right))
	// Items with the same bytes hold the same numbers and the same addresses, and so need no closer look.
	if sameBytes(a, b, uintptr(len(left))*p.size) {
		return true
	}
	for i := range uintptr(len(left)) {
		if !p.equal(unsafe.Add(a, i*p.size), unsafe.Add(b, i*p.size)) {
			return false
		}
	}
	return true
}

func sameBytes(a, b unsafe.Pointer, size uintptr) bool {
	return unsafe.String((*byte)(a), size) == unsafe.String((*byte)(b), size)
}
