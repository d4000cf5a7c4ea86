// Package memo holds the bounded tables in which other packages remember what they have built.
package memo

import (
	"unsafe"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// Table is a bounded table that drops its least recently used entry. It takes no lock.
type Table[V any] struct{ entries *simplelru.LRU[string, V] }

// New returns an empty Table. dropped may be nil.
func New[V any](capacity int, dropped func(key string, value V)) Table[V] {
	entries, err := simplelru.NewLRU(capacity, dropped)
	if err != nil {
		panic(err)
	}
	return Table[V]{entries}
}

// Get looks a key up without copying it.
func (m Table[V]) Get(key []byte) (V, bool) {
	return m.entries.Get(unsafe.String(unsafe.SliceData(key), len(key)))
}

// Put stores a value under a copy of key.
func (m Table[V]) Put(key []byte, value V) { m.entries.Add(string(key), value) }

// Remove drops the value of a key, if there is one.
func (m Table[V]) Remove(key []byte) { m.entries.Remove(string(key)) }

// DeleteFunc drops the values that match.
func (m Table[V]) DeleteFunc(matches func(V) bool) {
	for _, key := range m.entries.Keys() {
		if value, _ := m.entries.Peek(key); matches(value) {
			m.entries.Remove(key)
		}
	}
}
