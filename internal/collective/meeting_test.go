package collective

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/kernel"
)

// exchangeAs meets the other ranks with a key, and then runs an all-reduce.
func exchangeAs(g *Group, key []byte) error {
	c := allReduce(g)
	meeting, err := c.Meet(kernel.Offer{Key: key})
	if err == nil && key != nil {
		_, err = meeting.Await(func() error { return c.Run(make([]byte, 4), make([]byte, 4)) })
	}
	return err
}

// repeat has all ranks go through a step some times, with a letter for the key of each collective.
func repeat(t *testing.T, groups []*Group, step string, times int) (comparisons int64) {
	t.Helper()
	before := groups[0].Comparisons.Load()
	for range times {
		for _, key := range []byte(step) {
			backendtest.Must(t, errors.Join(onEachRank(func(rank int) error { return exchangeAs(groups[rank], []byte{key}) })...))
		}
	}
	return groups[0].Comparisons.Load() - before
}

func TestRanksCompareAStepUntilItRepeatsAndAgainWhenAllTurnToAnother(t *testing.T) {
	// These are the collectives of FSDP, with the root's and then those of four layers.
	const training, evaluation = "RggggGsGsGsGsS", "Rgggg"
	groups := onHost(t)
	repeat(t, groups, training, 2)
	if count := repeat(t, groups, training, 5); count != 0 {
		t.Errorf("a settled loop made %d comparisons", count)
	}
	repeat(t, groups, evaluation, 3)
	repeat(t, groups, training, 3)
	if count := repeat(t, groups, training, 5); count != 0 {
		t.Errorf("it made %d comparisons after an evaluation", count)
	}
}

func TestARankThatLeavesASettledLoopIsFoundOut(t *testing.T) {
	for name, test := range map[string]struct {
		key  []byte
		want [ranks]error
	}{
		"it differs":       {otherKey, [ranks]error{errMismatch, errMismatch, errMismatch}},
		"it cannot launch": {nil, [ranks]error{errPeerFailed, nil, errPeerFailed}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			groups := onHost(t)
			repeat(t, groups, "ab", 3)
			keys := [][]byte{{'a'}, test.key, {'a'}}
			for rank, err := range onEachRank(func(rank int) error { return exchangeAs(groups[rank], keys[rank]) }) {
				requireFailure(t, err, test.want[rank])
			}
			if !groups[0].IsInUse() {
				t.Error("the peers of a wait that was given up would be freed")
			}
		})
	}
}

func TestRanksJoinOnlyWhileAllOfferTheSameProgram(t *testing.T) {
	groups := onDevices(t)
	joins := func(programs ...[]byte) bool {
		var joined [ranks]bool
		backendtest.Must(t, errors.Join(onEachRank(func(rank int) error {
			meeting, err := allReduce(groups[rank]).Meet(kernel.Offer{Key: oneKey, Joined: programs[rank]})
			joined[rank] = meeting.Joins
			return err
		})...))
		if joined[0] != joined[1] || joined[1] != joined[2] {
			t.Fatalf("the ranks disagree: %v", joined)
		}
		return joined[0]
	}
	var got []bool
	for range 5 {
		joins(nil, nil, nil)
	}
	for range 6 {
		got = append(got, joins(oneKey, oneKey, oneKey))
	}
	got = append(got, joins(oneKey, otherKey, oneKey), joins(oneKey, oneKey, nil), joins(oneKey, oneKey, oneKey))
	// What ran apart is compared again at the eighth collective.
	if want := []bool{false, false, false, true, true, true, false, false, true}; !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestAnyLoopComesToBePredictedHoweverLongTheRun(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var h history
	for range 200 {
		step := make([]int64, 1+random.IntN(40))
		for i := range step {
			step[i] = 1 + random.Int64N(3)
		}
		for round := range 12 {
			for _, token := range step {
				if round == 11 && len(step) > 8 && !h.predicts(token) {
					t.Fatalf("%v is not predicted after %d collectives", step, h.count)
				}
				h.add(agreed{token: token})
			}
		}
	}
	if h.count < 2*maxHistory || len(h.past) > maxHistory {
		t.Errorf("it holds %d of %d", len(h.past), h.count)
	}
}
