package memo

const recentBits = 9

// Recent finds a value that was used lately, without making its key. A Hint only says where to look, and
// may leave anything out, so the caller must compare what it finds with what it wants. The zero Recent is empty.
type Recent[V any] [1 << recentBits]*V

// Hint is a quick and weak hash.
type Hint uint64

// With mixes a number into the hint.
func (h Hint) With(number uint64) Hint { return (h<<7 ^ h>>57 ^ Hint(number)) * 0x9e3779b97f4a7c15 }

// WithInts mixes a list into the hint.
func (h Hint) WithInts(items []int) Hint {
	for _, item := range items {
		h = h.With(uint64(item))
	}
	return h
}

// At returns the place for the values with a hint. It holds nil, or the last value that was put there.
func (r *Recent[V]) At(hint Hint) **V { return &r[hint>>(64-recentBits)] }
