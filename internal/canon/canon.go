// Package canon derives the key of a value from all of its fields, so that a field that is added
// later cannot be forgotten. Two values of one type have the same encoding only if they are equal.
// A nil list equals an empty one, and floats are compared by their bits.
//
// A field's tag can make one of two exceptions:
//
//	key:"-"   leaves the field out. Its comment must say why no user of the key depends on it.
//	key:"id"  marks the field that stands for its whole struct, wherever a pointer to that struct is
//	          encoded. It is usually the Sum of the other fields, which is then computed only once.
//
// A function, a channel or an interface has no encoding, so a struct must leave such a field out.
package canon

import (
	"crypto/sha256"
	"reflect"
	"sync"
	"unsafe"
)

// Digest identifies a value by its content.
type Digest [16]byte

// Encoder encodes the values of one type. The zero Encoder is ready, and is safe for concurrent use.
type Encoder[T any] struct {
	once   sync.Once
	layout *layout
}

// Append appends the encoding of a value. It panics if the type has no encoding.
func (e *Encoder[T]) Append(data []byte, value *T) []byte {
	e.once.Do(e.derive)
	return e.layout.append(data, unsafe.Pointer(value))
}

// Equal reports whether two values have the same encoding, which is quicker than to make either.
func (e *Encoder[T]) Equal(a, b *T) bool {
	e.once.Do(e.derive)
	return e.layout.equal(unsafe.Pointer(a), unsafe.Pointer(b))
}

func (e *Encoder[T]) derive() { e.layout = layouts{}.layoutOf(reflect.TypeFor[T]()) }

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// Sum hashes the encoding of a value. It is the same in every process.
func (e *Encoder[T]) Sum(value *T) Digest {
	buffer := buffers.Get().(*[]byte)
	defer buffers.Put(buffer)
	*buffer = e.Append((*buffer)[:0], value)
	sum := sha256.Sum256(*buffer)
	return Digest(sum[:])
}
