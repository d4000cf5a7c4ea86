package recompute

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// A value that is this many times smaller than its launch's largest is not worth a program's change. That is not tuned.
const leastShare = 64

// candidate is the outputs of one node. They are dropped together, since they are computed together.
type candidate struct {
	*forward
	ids []program.ID
	// cost is the work for each byte.
	cost float64
}

// Limits says what a launch that is being bound forbids.
type Limits struct {
	// IsKept marks the values that it needs, and IsDonated those that it or a later one will overwrite.
	IsKept, IsDonated func(*tape.Value) bool
}

// Drop frees at least so many bytes, if it can. Those that cost least to compute again go first, and of those the oldest.
func (all *Launches) Drop(bytes int, limits Limits) {
	for _, f := range all.open() {
		all.findCandidates(f)
	}
	var ranked [3][]candidate
	for _, f := range all.all {
		for _, c := range f.candidates {
			if c.ids = c.droppable(limits); len(c.ids) > 0 {
				rank := c.rank(all.last)
				ranked[rank] = append(ranked[rank], c)
			}
		}
	}
	goal := all.memory.Held - bytes
	for _, candidates := range ranked {
		slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.cost, b.cost) })
		for _, c := range candidates {
			if all.memory.Held <= goal {
				return
			}
			all.drop(c, limits)
		}
	}
}

func (all *Launches) findCandidates(f *forward) {
	largest := 0
	for _, t := range f.Program.Results {
		largest = max(largest, t.Bytes())
	}
	for i, n := range f.graph.Nodes {
		c, bytes := candidate{forward: f}, 0
		for id := n.First; id < n.End(); id++ {
			if size := f.graph.Types[id].Bytes(); f.values[id] != nil && isAlive(f.values[id]) && size*leastShare > largest {
				c.ids, bytes = append(c.ids, id), bytes+size
			}
		}
		if bytes == 0 || f.Calls[i] > f.lastForward {
			continue
		}
		if p := all.trace(f, c.ids, isAlive); !p.isBlocked {
			c.cost = float64(p.work) / float64(bytes)
			f.candidates = append(f.candidates, c)
		}
	}
}

func (c candidate) droppable(limits Limits) (ids []program.ID) {
	for _, id := range c.ids {
		if v := c.values[id]; v.MayDrop() && !c.isCheckpoint[id] && !limits.IsKept(v) {
			ids = append(ids, id)
		}
	}
	return ids
}

// rank puts first what will most likely never be needed again. Last come the results of the latest launch, of which it
// is not yet known which are checkpoints.
func (c candidate) rank(latest int) int {
	switch {
	case !slices.ContainsFunc(c.ids, func(id program.ID) bool { return !c.values[id].IsSpent() }):
		return 0
	case c.number < latest:
		return 1
	}
	return 2
}

// drop drops those of a candidate's values that can be computed from what is left.
func (all *Launches) drop(c candidate, limits Limits) {
	mayPin := func(v *tape.Value) bool { return isAlive(v) && v.MayPin() && !limits.IsDonated(v) }
	if all.dropFrom(c.forward, c.ids, mayPin) || len(c.ids) == 1 {
		return
	}
	// A compiled layer has some results that need its weights, and some that do not.
	for _, id := range c.ids {
		all.dropFrom(c.forward, []program.ID{id}, mayPin)
	}
}

// dropFrom drops all of some values, or none. An input that has died is dropped too, if its own launch can make it of live values.
func (all *Launches) dropFrom(f *forward, ids []program.ID, mayPin func(*tape.Value) bool) bool {
	needs, dead := all.needsOf(f, ids, mayPin), map[*tape.Value][]*tape.Value{}
	if needs == nil {
		return false
	}
	for _, v := range needs {
		if mayPin(v) {
			continue
		}
		at, isKnown := all.places[v]
		if !isKnown || isAlive(v) || !v.MayPin() {
			return false
		}
		if dead[v] = all.needsOf(at.forward, []program.ID{at.id}, mayPin); dead[v] == nil || slices.ContainsFunc(dead[v], func(v *tape.Value) bool { return !mayPin(v) }) {
			return false
		}
	}
	for _, v := range needs {
		if dead[v] != nil {
			all.memory.Drop(v, dead[v])
		}
	}
	for _, id := range ids {
		all.memory.Drop(f.values[id], needs)
	}
	return true
}

// needsOf returns the values that some others would be computed from, or nil if they cannot be.
func (all *Launches) needsOf(f *forward, ids []program.ID, mayPin func(*tape.Value) bool) []*tape.Value {
	p := all.trace(f, ids, mayPin)
	if p.isBlocked {
		return nil
	}
	needs := make([]*tape.Value, len(p.sources))
	for i, id := range p.sources {
		needs[i] = f.values[id]
	}
	return needs
}

// Dropped returns the dropped values that something other than another one needs, and their size. pinnedBytes is the size of what
// they alone keep, or will keep once an optimizer has replaced it.
func (all *Launches) Dropped() (values []*tape.Value, bytes, pinnedBytes int) {
	isCounted := map[*tape.Value]bool{}
	for _, f := range all.all {
		for _, v := range f.Outputs {
			if !v.IsDropped() {
				continue
			}
			if !v.IsOnlyPinned() {
				values, bytes = append(values, v), bytes+v.Type.Bytes()
			}
			for _, needed := range v.Needs() {
				if needed.IsResident() && (needed.IsOnlyPinned() || needed.IsParameter) && !isCounted[needed] {
					pinnedBytes, isCounted[needed] = pinnedBytes+needed.Type.Bytes(), true
				}
			}
		}
	}
	return values, bytes, pinnedBytes
}
