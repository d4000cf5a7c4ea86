package padding

import "math/bits"

// Above returns the smallest bucket that holds a size. Buckets are the powers of two from 8, a TPU's
// sublanes, and from 512 on also the sizes halfway between them.
func Above(size int) int {
	power := max(1<<bits.Len(uint(size-1)), 8)
	if halfway := power / 4 * 3; halfway > 512 && halfway >= size {
		return halfway
	}
	return power
}

// A sequence of tokens that is appended to gets this much room at once, since a sampler that feeds it back would
// compile its model for each smaller bucket. It is the side of a TPU's matrix unit, so on a chip the padding is free.
const tokenRoom = 128

// That holds for up to this many sequences. With 50,000 logits for each token, they then take 400 MB.
const maxRoomySequences = 16

// size is a variable, as its limit is chosen.
type size struct {
	// before is its value in the baseline.
	now, before    int
	beforeIsSteady bool
	// uses counts the dimensions that it stands for, and stored is its greatest size in an input.
	uses, stored int
	// growsTo is the size that an append makes of it.
	growsTo *size
	// room is the least limit that such an append takes.
	room int

	limit     int
	isDerived bool
}

// chooseLimits gives buckets to as few sizes as it can, and to the others the values that they would
// have if those were at their limits. Then a length, that length plus one and its product with the
// batch all outgrow a program at once, and each bucket needs one program.
//
// Any limits would give right results, since each launch is checked against them.
func chooseLimits(sizes []size) {
	for i := range sizes {
		if s := &sizes[i]; s.stored > s.now {
			s.limit = s.stored
		}
	}
	// An append is in place only if both sides have one limit.
	for i := range sizes {
		if s := &sizes[i]; s.growsTo != nil && s.growsTo.now <= 2*s.now {
			s.limit = max(s.limit, s.growsTo.limit)
			if s.limit < s.growsTo.now {
				s.limit = max(Above(s.growsTo.now), s.room)
			}
			s.growsTo.limit, s.growsTo.isDerived = s.limit, true
		}
	}
	for {
		for deriveAny(sizes) {
		}
		root := nextRoot(sizes)
		if root == nil {
			return
		}
		// A short last batch then needs no more memory than a whole one.
		root.limit = Above(root.now)
		if root.beforeIsSteady && root.now < root.before {
			root.limit = min(root.limit, root.before)
		}
	}
}

func (s *size) isOpen() bool { return s.uses > 0 && s.limit == 0 }

func (s *size) movesWith(other *size) bool {
	return s.now != s.before && s.now-s.before == other.now-other.before
}

// nextRoot returns the smallest open size, or one that moves with it and is used more.
func nextRoot(sizes []size) (root *size) {
	for i := range sizes {
		if s := &sizes[i]; s.isOpen() && (root == nil || s.now < root.now) {
			root = s
		}
	}
	for i := range sizes {
		if s := &sizes[i]; s.isOpen() && s.movesWith(root) && s.uses > root.uses {
			root = s
		}
	}
	return root
}

func deriveAny(sizes []size) (changed bool) {
	var known []*size
	for i := range sizes {
		if s := &sizes[i]; s.limit > 0 && s.now != s.before {
			known = append(known, s)
		}
	}
	for i := range sizes {
		if s := &sizes[i]; s.isOpen() {
			s.limit = s.following(known)
			if s.limit > 0 {
				s.isDerived, changed = true, true
			}
		}
	}
	return changed
}

// following returns the limit of a size that is a known one plus a constant, or is in proportion to
// one or to the product of two. It returns zero if there is none, or if that would waste too much.
func (s *size) following(known []*size) int {
	scaled := func(now, before, limit, waste int) int {
		if s.now*before != s.before*now || limit*s.now%now != 0 || limit > waste*now {
			return 0
		}
		return limit * s.now / now
	}
	for _, a := range known {
		// A size that follows a sequence of tokens is as far ahead as that.
		waste := 2
		if a.limit == tokenRoom && (a.room > 0 || a.stored == a.limit) {
			waste = tokenRoom
		}
		if limit := a.limit + s.now - a.now; s.movesWith(a) && limit <= Above(waste*s.now) {
			return limit
		}
		if limit := scaled(a.now, a.before, a.limit, waste); limit > 0 {
			return limit
		}
	}
	for _, a := range known {
		for _, b := range known {
			if limit := scaled(a.now*b.now, a.before*b.before, a.limit*b.limit, 4); limit > 0 {
				return limit
			}
		}
	}
	return 0
}
