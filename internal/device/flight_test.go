package device

import (
	"testing"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/graph"
)

func TestLaunchesAreIssuedAheadAsFarAsMemoryAllows(t *testing.T) {
	entry, _ := cache.NewPrograms(1).Get(nil, func() cache.Built { return cache.Built{Temporaries: 5} })
	<-entry.Ready()
	for _, c := range []struct{ limit, mostInFlight, doubtful, want int }{
		{limit: 1e6, mostInFlight: 32, doubtful: -1, want: 32},
		{limit: 1e6, mostInFlight: 2, doubtful: -1, want: 2},
		{limit: 1e6, mostInFlight: 32, doubtful: 7, want: 7},
		// The first needs 105 bytes, and each later one 15 more.
		{limit: 150, mostInFlight: 32, doubtful: -1, want: 4},
		{limit: 105, mostInFlight: 32, doubtful: -1, want: 2},
	} {
		q := queue{budget: &budget{Limit: c.limit}, mostInFlight: c.mostInFlight}
		for i := range 40 {
			q.jobs = append(q.jobs, &job{Launch: &graph.Launch{Bytes: 100, Batch: &graph.Batch{}}, entry: entry, allocated: 10 * i, isInDoubt: i == c.doubtful})
		}
		for q.mayIssue() {
			q.issued++
		}
		if q.issued != c.want {
			t.Errorf("%+v: %d were issued", c, q.issued)
		}
	}
}

// onHost stands for a collective that the host runs.
type onHost struct{ graph.Collective }

func (onHost) RunsOnHost() bool { return true }

func TestLaunchesOvertakeAnExchangeOnTheHostUntilOneNeedsItsMemory(t *testing.T) {
	entry, _ := cache.NewPrograms(1).Get(nil, func() cache.Built { return cache.Built{} })
	<-entry.Ready()
	sent, received, other := &graph.Cell{}, &graph.Cell{}, &graph.Cell{}
	exchange := &job{Launch: &graph.Launch{Batch: &graph.Batch{}, Collective: onHost{}, Inputs: []*graph.Cell{sent}, Outputs: []*graph.Cell{received}}}
	taking := func(input *graph.Cell) *job {
		return &job{Launch: &graph.Launch{Batch: &graph.Batch{}, Inputs: []*graph.Cell{input}}, entry: entry}
	}
	step := taking(other)
	step.Batch.IsOneCall = true
	for name, blocked := range map[string]*job{"a step": step, "its result": taking(received), "its input": taking(sent), "the next exchange": exchange} {
		q := queue{budget: &budget{Limit: 1e6}, mostInFlight: 2, jobs: []*job{exchange, taking(other), taking(other), taking(other), blocked}}
		for q.mayIssue() {
			q.issued++
		}
		if q.issued != 4 {
			t.Errorf("before %s, %d were issued", name, q.issued)
		}
	}
}
