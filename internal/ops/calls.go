package ops

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/wire"
)

// The cache starts again once their requests add up to this many words.
const maxCachedWords = 1 << 18

// cachedCall is a call's request, decoded once, with slots for what is no part of a signature: the
// places of tensors, and the numbers that are passed at run time. Every other word is
// compared, so two calls that match it have the same signature, unless their rule branches on a number.
type cachedCall struct {
	wording
	// args shares its lists with the words. Its slots hold what the latest call filled in.
	args  aten.Args
	slots wire.Slots
	// followers holds the entries that came after this one, the latest first.
	followers [4]*cachedCall
	// isPlaced says that checkPlacement has passed a call that matched.
	isPlaced bool
	// lowerings holds what the op's rule gave: one, or for a foreach op one for each position of its lists.
	lowerings []branchLowering
}

// wording is what a cached call is known by.
type wording struct {
	// heading has all of the call but its values.
	heading aten.Args
	words   []int
}

var (
	wordings canon.Encoder[wording]
	headings canon.Encoder[aten.Args]
)

// matches reports whether a call differs from the cached one only in its slots.
func (c *cachedCall) matches(call *wording) bool {
	if len(c.words) != len(call.words) || c.heading.Op != call.heading.Op {
		return false
	}
	c.slots.Carry(c.words, call.words)
	return slices.Equal(c.words, call.words) && headings.Equal(&c.heading, &call.heading)
}

// calls is an inline cache of them. A loop makes its calls in the same order every time, so it first
// tries the entries that have followed the last one, which takes no decoding and no key.
type calls struct {
	byKey map[string]*cachedCall
	words int
	last  *cachedCall
	// These are reused from call to call.
	call, zeroed wording
	zeros        []int
	key          []byte
}

// find returns the entry for t.call. The decoder is used only if the entry was not foreseen.
func (t *calls) find(d *wire.Decoder, places []int) *cachedCall {
	var c *cachedCall
	if t.last == nil {
		c = t.lookUp(d, places)
	} else {
		followers, i := &t.last.followers, 0
		for i < len(followers) && followers[i] != nil && !followers[i].matches(&t.call) {
			i++
		}
		if i == len(followers) || followers[i] == nil {
			i, c = len(followers)-1, t.lookUp(d, places)
		} else {
			c = followers[i]
		}
		for ; i > 0; i-- {
			followers[i], followers[i-1] = followers[i-1], c
		}
	}
	t.last = c
	return c
}

// lookUp finds an entry by its key, which has zeros in the slots, or else makes it.
func (t *calls) lookUp(d *wire.Decoder, places []int) *cachedCall {
	call := &t.call
	t.zeroed = wording{call.heading, append(t.zeroed.words[:0], call.words...)}
	t.zeros = append(t.zeros[:0], make([]int, len(call.words))...)
	d.Reset(call.words, places).Call(call.heading.Op)
	d.Carry(t.zeroed.words, t.zeros)
	t.key = wordings.Append(t.key[:0], &t.zeroed)
	if c := t.byKey[string(t.key)]; c != nil {
		return c
	}
	// Entries hold their followers, so none can be collected until all are dropped together.
	if t.byKey == nil || t.words > maxCachedWords {
		t.byKey, t.words = map[string]*cachedCall{}, 0
	}
	c := newCachedCall(call, d, places)
	t.byKey[string(t.key)], t.words = c, t.words+len(c.words)
	return c
}

func newCachedCall(call *wording, d *wire.Decoder, places []int) *cachedCall {
	c, own := &cachedCall{wording: wording{call.heading, slices.Clone(call.words)}, args: call.heading}, d.Fresh()
	c.args.Values = own.Reset(c.words, places).Call(call.heading.Op)
	c.slots = own.Slots
	return c
}

// decode returns the call's arguments, which last until the next call. It fails as checkPlacement does.
func (in *invocation) decode() (aten.Args, error) {
	in.calls.call = wording{in.headingOf(in.Request), in.Words}
	c := in.calls.find(&in.decoder, in.Places)
	in.cached = c
	c.slots.Fill(in.Words)
	isPlaced := c.slots.Place(in.Places, &in.Storages, in.tape) && c.isPlaced
	if in.verifies {
		c.verify(in.argsOf(in.Request))
	} else if isPlaced {
		return c.args, nil
	}
	err := in.checkPlacement(c.args)
	if err != nil && isPlaced {
		panic(fault.Stale("decoding of %s", in.op.Name))
	}
	c.isPlaced = c.isPlaced || err == nil
	return c.args, err
}

// verify panics unless the entry has been filled to what a call decodes to.
func (c *cachedCall) verify(fresh aten.Args) {
	same := headings.Equal(&c.args, &fresh)
	if same {
		fresh.Each(func(place aten.Place, arg *aten.Arg) {
			v := &c.args.In(place).View
			same = same && v.Storage == arg.View.Storage && v.Offset == arg.View.Offset
		})
	}
	if !same {
		panic(fault.Stale("decoding of %s", fresh.Op.Name))
	}
}

// branchLowering is the template that a rule gave for one of its branches.
type branchLowering struct {
	template *aten.Template
	branch   int
}

// ruled is tiers.lowered for the op's rule, at a position of a foreach op's lists or else at zero. It
// needs no key if the last call that matched took the same branch.
func (in *invocation) ruled(position int, args aten.Args) lowering {
	c := in.cached
	if args.Measured != nil {
		return in.lowered(byRule, args)
	}
	for position >= len(c.lowerings) {
		c.lowerings = append(c.lowerings, branchLowering{})
	}
	known, branch := &c.lowerings[position], args.Op.Rule.BranchOf(args)
	isHit := known.template != nil && known.branch == branch && known.template.Admit(args) == nil
	if isHit && !in.verifies {
		return lowering{template: known.template}
	}
	l := in.lowered(byRule, args)
	if isHit {
		lowering{template: known.template}.verify(l, args)
	}
	*known = branchLowering{l.template, branch}
	return l
}
