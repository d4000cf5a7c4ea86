package memo

import "iter"

// An entry lasts this many steps after its last use. That must span the training between two evaluations, and is not tuned.
const lifetime = 1 << 15

// Fading is a Table for what has been seen of a script. It also forgets each entry that has long been left unused.
type Fading[V any] struct{ Table[*fading[V]] }

type fading[V any] struct {
	value V
	step  int
}

// NewFading returns an empty table.
func NewFading[V any](capacity int) Fading[V] { return Fading[V]{New[*fading[V]](capacity, nil)} }

// Has reports whether there is an entry in the given step. It does not count as a use.
func (m Fading[V]) Has(key []byte, step int) bool {
	entry, known := m.Get(key)
	return known && step-entry.step <= lifetime
}

// At returns an entry, and whether it was there. A new one is zero.
func (m Fading[V]) At(key []byte, step int) (value *V, known bool) {
	entry, known := m.Get(key)
	if known = known && step-entry.step <= lifetime; !known {
		entry = &fading[V]{}
		m.Put(key, entry)
	}
	entry.step = max(entry.step, step)
	return &entry.value, known
}

func (m Fading[V]) Len() int { return m.entries.Len() }

// Values yields the entries, from the least recently used on.
func (m Fading[V]) Values() iter.Seq[*V] {
	return func(yield func(*V) bool) {
		for _, entry := range m.entries.Values() {
			if !yield(&entry.value) {
				return
			}
		}
	}
}
