package session

import (
	"cmp"
	"maps"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/schedule/padding"
)

// A script chooses most settings for a `with` block. The blocks of two threads may overlap and end in any order, so no
// block saves a value to put it back. The open blocks are listed instead, and each thread's settings follow from the list.
// For each setting, a thread heeds its own innermost block. With none, it heeds the latest block of any other thread.

// Choices holds some settings. Those that are nil are left as they are.
type Choices struct {
	EagerMode *EagerMode     `json:"eager_mode"`
	Precision *hlo.Precision `json:"precision"`
	Padding   *padding.Mode  `json:"padding"`
	IsDry     *bool          `json:"dry"`
	// Options are XLA's, by name. They go on top of those of the thread's outer blocks.
	Options map[string]string `json:"options"`
	// Scope goes before the names of ops in programs, after those of the thread's outer blocks.
	Scope string `json:"scope"`
}

// over returns the choices, with others in the place of those that are not made.
func (c Choices) over(others Choices) Choices {
	if c.Options == nil {
		c.Options = others.Options
	}
	return Choices{
		cmp.Or(c.EagerMode, others.EagerMode), cmp.Or(c.Precision, others.Precision), cmp.Or(c.Padding, others.Padding),
		cmp.Or(c.IsDry, others.IsDry), c.Options, cmp.Or(c.Scope, others.Scope),
	}
}

// within returns the choices of a block that is nested in others of its thread.
func (c Choices) within(outer Choices) Choices {
	if c.Options != nil {
		merged := map[string]string{}
		maps.Copy(merged, outer.Options)
		maps.Copy(merged, c.Options)
		c.Options = merged
	}
	if c.Scope != "" && outer.Scope != "" {
		c.Scope = outer.Scope + "/" + c.Scope
	}
	return c
}

// block is a `with` block that has begun and not ended.
type block struct {
	Choices
	id, thread int
	// isPrivate hides it from other threads.
	isPrivate bool
}

// blocks never changes once it is made, so it is read without the lock.
type blocks struct {
	// outside holds the settings outside all blocks, and open the blocks in the order in which they began.
	outside Choices
	open    []block
	// byThread has the settings of each thread that has a block, and ofOthers those of the rest.
	byThread map[int]*Choices
	ofOthers Choices
}

func newBlocks(outside Choices, open []block) *blocks {
	b := &blocks{outside, open, map[int]*Choices{}, outside}
	for _, each := range open {
		if !each.isPrivate {
			b.ofOthers = each.over(b.ofOthers)
		}
	}
	for _, each := range open {
		own := each.over(*b.of(each.thread))
		b.byThread[each.thread] = &own
	}
	return b
}

// of returns the settings of a thread.
func (b *blocks) of(thread int) *Choices {
	if own := b.byThread[thread]; own != nil {
		return own
	}
	return &b.ofOthers
}

func (b *blocks) with(inner block) *blocks {
	var outer Choices
	for _, each := range b.open {
		if each.thread == inner.thread {
			outer = each.over(outer)
		}
	}
	inner.Choices = inner.within(outer)
	return newBlocks(b.outside, append(slices.Clone(b.open), inner))
}

func (b *blocks) without(id int) *blocks {
	return newBlocks(b.outside, slices.DeleteFunc(slices.Clone(b.open), func(each block) bool { return each.id == id }))
}

// withEagerMode changes the mode until the end of the thread's innermost block that has one, or else for good.
func (b *blocks) withEagerMode(thread int, mode EagerMode) *blocks {
	outside, open := b.outside, slices.Clone(b.open)
	changed := &outside
	for i := range open {
		if open[i].thread == thread && open[i].EagerMode != nil {
			changed = &open[i].Choices
		}
	}
	changed.EagerMode = &mode
	return newBlocks(outside, open)
}
