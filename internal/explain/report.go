// Package explain says why a script compiles, reads and falls back. All of it needs the recording lock.
package explain

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"
)

// Kind is "compile", "read", "fallback" or "change".
type Kind string

const (
	Compile  Kind = "compile"
	Read     Kind = "read"
	Fallback Kind = "fallback"
	Change   Kind = "change"
)

// Event stands for all occurrences with one kind, site and cause.
type Event struct {
	Kind    Kind    `json:"kind"`
	Site    int     `json:"site"`
	Cause   string  `json:"cause"`
	Count   int     `json:"count"`
	Seconds float64 `json:"seconds"`
}

// Cost is the nanoseconds that one occurrence took. It may be set later, and without the lock.
type Cost = atomic.Int64

// Report collects the events of one block.
type Report struct {
	events []Event
	costs  map[Event][]*Cost
	steadiness
}

// Add notes an occurrence of an event that has no count or time.
func (r *Report) Add(event Event, cost *Cost) {
	if r.costs == nil {
		r.costs = map[Event][]*Cost{}
	}
	if r.costs[event] == nil {
		r.events = append(r.events, event)
	}
	r.costs[event] = append(r.costs[event], cost)
}

// Events returns the events, costliest first. A compile that took no time was a load from disk.
func (r *Report) Events() []Event {
	events := []Event{}
	for _, event := range r.events {
		for _, cost := range r.costs[event] {
			if took := time.Duration(cost.Load()); took > 0 || event.Kind != Compile {
				event.Count, event.Seconds = event.Count+1, event.Seconds+took.Seconds()
			}
		}
		if event.Count > 0 {
			events = append(events, event)
		}
	}
	slices.SortStableFunc(events, func(a, b Event) int { return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(b.Count, a.Count)) })
	return events
}
