package collective

import (
	"cmp"
	"slices"
)

// A message is one call of send or recv. It holds up the device until its peer takes part, so ranks
// that start theirs in the wrong order wait for each other for ever. The methods here choose the
// order. Each returns the ids of the messages that are to start now.
type message struct{ id, from, to int }

// AddSend notes a send. The ids of a group's messages must rise.
func (g *Group) AddSend(id, peer int) (due []int) {
	return g.add(message{id, g.Rank, peer}, g.inBatch)
}

// AddReceive notes a receive. On the host it is put off until its data is wanted, so that a later
// send can go first.
func (g *Group) AddReceive(id, peer int) (due []int) {
	return g.add(message{id, peer, g.Rank}, g.inBatch || g.IsOnHost)
}

func (g *Group) add(m message, waits bool) (due []int) {
	if !waits {
		return []int{m.id}
	}
	g.waiting = append(g.waiting, m)
	return nil
}

// AwaitReceive notes that a receive's data is wanted. Earlier ones from its peer arrive before it.
func (g *Group) AwaitReceive(id, peer int) (due []int) {
	return g.take(func(m message) bool { return m.from == peer && m.id <= id })
}

// BeginBatch has all messages wait for EndBatch.
func (g *Group) BeginBatch() { g.inBatch = true }

// EndBatch puts the messages in an order that all ranks share, so none waits for another in a circle.
// On the host a send never waits, so sends go first.
func (g *Group) EndBatch() (due []int) {
	g.inBatch = false
	slices.SortStableFunc(g.waiting, func(a, b message) int { return cmp.Or(a.from-b.from, a.to-b.to) })
	sends := g.take(func(m message) bool { return g.IsOnHost && m.from == g.Rank })
	return append(sends, g.take(func(message) bool { return true })...)
}

func (g *Group) take(isDue func(message) bool) (due []int) {
	for _, m := range g.waiting {
		if isDue(m) {
			due = append(due, m.id)
		}
	}
	g.waiting = slices.DeleteFunc(g.waiting, isDue)
	return due
}
