package cache

import (
	"unsafe"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// Memo is a bounded table that drops its least recently used entry. It takes no lock.
type Memo[V any] struct{ entries *simplelru.LRU[string, V] }

// NewMemo returns an empty Memo. dropped may be nil.
func NewMemo[V any](capacity int, dropped func(key string, value V)) Memo[V] {
	entries, err := simplelru.NewLRU(capacity, dropped)
	if err != nil {
		panic(err)
	}
	return Memo[V]{entries}
}

// Get looks a key up without copying it.
func (m Memo[V]) Get(key []byte) (V, bool) {
	return m.entries.Get(unsafe.String(unsafe.SliceData(key), len(key)))
}

// Put stores a value under a copy of key.
func (m Memo[V]) Put(key []byte, value V) { m.entries.Add(string(key), value) }
