package collective

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestRanksWithDevicesOfTheirOwnExchangeOnThem(t *testing.T) {
	for rank, group := range onDevices(t) {
		exchange := allReduce(group)
		if exchange.RunsOnHost() || !slices.Equal(exchange.Devices(), []int{5, 6, 7}) {
			t.Errorf("rank %d has the devices %v, and RunsOnHost is %v", rank, exchange.Devices(), exchange.RunsOnHost())
		}
	}
}

func TestRanksThatShareADeviceExchangeOnTheHost(t *testing.T) {
	groups, err := join([ranks]int{0, 1, 0}, false)
	if err != nil || !allReduce(groups[1]).RunsOnHost() {
		t.Errorf("got %+v and the error %v", groups[1], err)
	}
}

func TestAPluginThatSpansProcessesMustGiveEachRankItsOwnDevice(t *testing.T) {
	if _, err := join([ranks]int{0, 1, 0}, true); err == nil || !strings.Contains(err.Error(), "launch with torchrun") {
		t.Errorf("got the error %v", err)
	}
}

func TestJoiningFailsIfTheRanksDoNotMeet(t *testing.T) {
	if _, err := Join(&deadPeers{}, 0, ranks, 0, false, time.Minute); err == nil || !strings.Contains(err.Error(), "did not meet: connection closed") {
		t.Errorf("got the error %v", err)
	}
}
