package device

import (
	"testing"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/tape"
)

func TestLaunchesAreIssuedAheadAsFarAsMemoryAllows(t *testing.T) {
	entry, _ := cache.NewPrograms(1).Get(nil, func() cache.Built { return cache.Built{Temporaries: 5} })
	<-entry.Ready()
	for _, c := range []struct{ limit, mostInFlight, doubtful, scale, want int }{
		{limit: 1e6, mostInFlight: 32, doubtful: -1, want: 32},
		{limit: 1e9, mostInFlight: 2, doubtful: -1, scale: 1e6, want: 2},
		// Light launches run ahead on any device.
		{limit: 1e9, mostInFlight: 2, doubtful: -1, scale: 1e4, want: 11},
		{limit: 1e6, mostInFlight: 32, doubtful: 7, want: 7},
		// The first needs 105 bytes, and each later one 15 more.
		{limit: 150, mostInFlight: 32, doubtful: -1, want: 4},
		{limit: 105, mostInFlight: 32, doubtful: -1, want: 2},
	} {
		q := Queue{budget: &budget{Total: c.limit}, mostInFlight: c.mostInFlight}
		for i := range 40 {
			q.jobs = append(q.jobs, &job{Launch: &outcome.Launch{Bytes: 100, Allocated: 10 * i * max(c.scale, 1), Batch: &outcome.Batch{}}, entry: entry, isInDoubt: i == c.doubtful})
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
type onHost struct{ kernel.Collective }

func (onHost) RunsOnHost() bool { return true }

func TestLaunchesOvertakeAnExchangeOnTheHostUntilOneNeedsItsMemory(t *testing.T) {
	entry, _ := cache.NewPrograms(1).Get(nil, func() cache.Built { return cache.Built{} })
	<-entry.Ready()
	sent, received, other := &tape.Cell{}, &tape.Cell{}, &tape.Cell{}
	exchange := &job{Launch: &outcome.Launch{Batch: &outcome.Batch{}, Collective: onHost{}, Inputs: []*tape.Cell{sent}, Outputs: []*tape.Cell{received}}}
	taking := func(input *tape.Cell) *job {
		return &job{Launch: &outcome.Launch{Batch: &outcome.Batch{}, Inputs: []*tape.Cell{input}}, entry: entry}
	}
	step := taking(other)
	step.Batch.IsOneCall = true
	for name, blocked := range map[string]*job{"a step": step, "its result": taking(received), "its input": taking(sent), "the next exchange": exchange} {
		q := Queue{budget: &budget{Total: 1e6}, mostInFlight: 2, jobs: []*job{exchange, taking(other), taking(other), taking(other), blocked}}
		for q.mayIssue() {
			q.issued++
		}
		if q.issued != 4 {
			t.Errorf("before %s, %d were issued", name, q.issued)
		}
	}
}
