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
			q.jobs = append(q.jobs, &job{Launch: &graph.Launch{Bytes: 100}, entry: entry, allocated: 10 * i, isInDoubt: i == c.doubtful})
		}
		for q.mayIssue() {
			q.issued++
		}
		if q.issued != c.want {
			t.Errorf("%+v: %d were issued", c, q.issued)
		}
	}
}
