package explain

import (
	"slices"
	"testing"
	"time"
)

func cost(took time.Duration) *Cost {
	var c Cost
	c.Store(int64(took))
	return &c
}

func TestEqualEventsAreMergedAndTheCostliestComesFirst(t *testing.T) {
	var r Report
	r.Add(Event{Kind: Read, Site: 1, Cause: "item"}, cost(time.Second))
	r.Add(Event{Kind: Read, Site: 2, Cause: "item"}, cost(2*time.Second))
	r.Add(Event{Kind: Read, Site: 1, Cause: "item"}, cost(2*time.Second))
	// A compile goes on in the background, so its cost arrives after the event.
	late := cost(0)
	r.Add(Event{Kind: Compile, Site: 1, Cause: "first run"}, late)
	late.Store(int64(5 * time.Second))

	want := []Event{{Compile, 1, "first run", 1, 5}, {Read, 1, "item", 2, 3}, {Read, 2, "item", 1, 2}}
	if got := r.Events(); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestALoadFromDiskIsNoCompile(t *testing.T) {
	var r Report
	r.Add(Event{Kind: Compile, Cause: "first run"}, cost(0))
	r.Add(Event{Kind: Fallback, Cause: "aten::x"}, cost(0))
	if got, want := r.Events(), []Event{{Kind: Fallback, Cause: "aten::x", Count: 1}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// Python iterates over the events, and a nil slice would reach it as None.
func TestAnEmptyReportHasAnEmptyList(t *testing.T) {
	if events := new(Report).Events(); events == nil || len(events) > 0 {
		t.Errorf("got %#v", events)
	}
}
