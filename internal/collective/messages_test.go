package collective

import (
	"slices"
	"testing"
)

func expectDue(t *testing.T, got []int, want ...int) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("messages %v were due, not %v", got, want)
	}
}

func TestAReceiveOnTheHostWaitsUntilItIsWanted(t *testing.T) {
	g := &Group{Rank: 0, IsOnHost: true}
	for i, peer := range []int{1, 2, 1, 1} {
		expectDue(t, g.AddReceive(i+1, peer))
	}
	expectDue(t, g.AddSend(5, 1), 5)
	expectDue(t, g.AwaitReceive(3, 1), 1, 3)
	expectDue(t, g.AwaitReceive(3, 1))
}

func TestABatchStartsInAnOrderThatAllRanksShare(t *testing.T) {
	for isOnHost, want := range map[bool][]int{false: {3, 2, 4, 1}, true: {2, 4, 3, 1}} {
		g := &Group{Rank: 1, IsOnHost: isOnHost}
		g.BeginBatch()
		expectDue(t, slices.Concat(g.AddReceive(1, 2), g.AddSend(2, 2), g.AddReceive(3, 0), g.AddSend(4, 2)))
		expectDue(t, g.EndBatch(), want...)
		expectDue(t, g.AddSend(5, 0), 5)
	}
}
