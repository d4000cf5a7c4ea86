package collective

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
)

func allReduce(g *Group) kernel.Collective {
	return g.Lower(&Call{Name: "all_reduce", Inputs: floats(1), Outputs: floats(1)}).Exchange.Collective
}

func sendTo(g *Group, peer int) kernel.Collective {
	return g.Lower(&Call{Name: "send", Peer: peer, Inputs: floats(1)}).Exchange.Collective
}

func recvFrom(g *Group, peer int) kernel.Collective {
	return g.Lower(&Call{Name: "recv", Peer: peer, Outputs: floats(1)}).Exchange.Collective
}

// requireFailure wants a distributed error with the given cause, or no error if the cause is nil.
func requireFailure(t *testing.T, err, cause error) {
	t.Helper()
	if cause == nil && err == nil {
		return
	}
	if cause == nil || err == nil || fault.KindOf(err) != fault.Distributed || !strings.Contains(err.Error(), cause.Error()) {
		t.Errorf("got the error %v, want %v", err, cause)
	}
}

// offer meets the other ranks with one key.
func offer(c kernel.Collective, key []byte) error {
	_, err := c.Meet(kernel.Offer{Key: key})
	return err
}

var oneKey, otherKey = []byte("one program"), []byte("another program")

func TestEveryRankLearnsWhetherAllBringTheSameKey(t *testing.T) {
	for name, test := range map[string]struct {
		keys [ranks][]byte
		want [ranks]error
	}{
		"all agree": {[ranks][]byte{oneKey, oneKey, oneKey}, [ranks]error{}},
		// The odd token is the largest in one of the next two cases, and the smallest in the other.
		"one differs": {[ranks][]byte{oneKey, oneKey, otherKey}, [ranks]error{errMismatch, errMismatch, errMismatch}},
		"two differ":  {[ranks][]byte{oneKey, otherKey, otherKey}, [ranks]error{errMismatch, errMismatch, errMismatch}},
		// A rank that cannot launch has an error of its own to raise.
		"one cannot launch": {[ranks][]byte{oneKey, nil, oneKey}, [ranks]error{errPeerFailed, nil, errPeerFailed}},
	} {
		t.Run(name, func(t *testing.T) {
			groups := onDevices(t)
			for rank, err := range onEachRank(func(rank int) error { return offer(allReduce(groups[rank]), test.keys[rank]) }) {
				requireFailure(t, err, test.want[rank])
			}
		})
	}
}

func TestASendAndItsRecvCompareKeysWithoutTheOtherRanks(t *testing.T) {
	for name, test := range map[string]struct {
		groups           func(*testing.T) []*Group
		sendersKey       []byte
		sender, receiver error
	}{
		"on devices, agreeing":  {onDevices, oneKey, nil, nil},
		"on devices, differing": {onDevices, otherKey, errMismatch, errMismatch},
		"on devices, no input":  {onDevices, nil, nil, errPeerFailed},
		"on the host, agreeing": {onHost, oneKey, nil, nil},
		// A send on the host does not wait for its peer, so only the receiver can tell.
		"on the host, differing": {onHost, otherKey, nil, errMismatch},
	} {
		t.Run(name, func(t *testing.T) {
			groups := test.groups(t)
			errs := onEachRank(func(rank int) error {
				switch rank {
				case 0:
					return offer(sendTo(groups[0], 2), test.sendersKey)
				case 2:
					return offer(recvFrom(groups[2], 0), oneKey)
				}
				return nil
			})
			requireFailure(t, errs[0], test.sender)
			requireFailure(t, errs[2], test.receiver)
		})
	}
}

func TestSendsOnTheHostArriveInOrderWithTheValuesThatTheyHad(t *testing.T) {
	const count = 20
	groups, buffer := onHost(t), make([]byte, 4)
	send, recv := sendTo(groups[0], 1), recvFrom(groups[1], 0)
	for i := range byte(count) {
		buffer[0] = i
		backendtest.Must(t, send.Run(buffer, nil))
	}
	backendtest.Must(t, groups[0].Drain())
	for i := range byte(count) {
		backendtest.Must(t, recv.Run(nil, buffer))
		if buffer[0] != i {
			t.Fatalf("message %d came in place of %d", buffer[0], i)
		}
	}
}

func TestAGroupThatHasFailedTriesNothingMore(t *testing.T) {
	group, peers := onHost(t)[0], &deadPeers{}
	group.peers = peers
	requireFailure(t, offer(allReduce(group), oneKey), errors.New("rank 0 of 3: a rank has died, or did not reach it within 1m0s"))
	requireFailure(t, offer(allReduce(group), oneKey), errors.New("was not tried, since its group has failed"))
	if peers.attempts != 1 {
		t.Errorf("it tried %d times", peers.attempts)
	}
}

func TestDrainReportsASendThatFailedInTheBackground(t *testing.T) {
	group := onHost(t)[0]
	group.peers = &deadPeers{}
	backendtest.Must(t, offer(sendTo(group, 1), oneKey))
	requireFailure(t, group.Drain(), errors.New("connection closed"))
}

func TestImaginedRanksAreCopiesOfThisOne(t *testing.T) {
	gather := Alone(0, []int{0, 1, 2}).Lower(&Call{Name: "all_gather", Inputs: floats(1), Outputs: floats(3)}).Exchange.Collective
	output := make([]byte, 12)
	backendtest.Must(t, offer(gather, oneKey))
	backendtest.Must(t, gather.Run(backendtest.Bytes([]float32{7}), output))
	if got := backendtest.Floats(output); !slices.Equal(got, []float32{7, 7, 7}) {
		t.Errorf("got %v", got)
	}
}
