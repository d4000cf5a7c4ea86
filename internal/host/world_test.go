package host

import (
	"maps"
	"slices"
	"strings"
	"testing"
)

type mapStore map[string][]byte

func (s mapStore) Put(key string, value []byte) error { s[key] = value; return nil }
func (s mapStore) TryGet(key string) ([]byte, error)  { return s[key], nil }

func v6eHost(chips int, world World, environment map[string]string) Host {
	return Host{TPUs: slices.Repeat([]string{"0x006f"}, chips), World: world, Environment: environment}
}

func TestARankOnOneHostGetsItsChipAndPort(t *testing.T) {
	got, err := v6eHost(4, World{Rank: 2, Size: 4, LocalRank: 2, LocalSize: 4}, map[string]string{"LIBTPU_INIT_ARGS": "--x"}).rankEnvironment()
	want := map[string]string{
		"CLOUD_TPU_TASK_ID": "2", "TPU_VISIBLE_DEVICES": "2", "TPU_VISIBLE_CHIPS": "2",
		"TPU_PROCESS_BOUNDS": "2,2,1", "TPU_HOST_BOUNDS": "2,2,1",
		"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
		"TPU_PROCESS_ADDRESSES": "localhost:8070,localhost:8071,localhost:8072,localhost:8073", "TPU_PROCESS_PORT": "8072",
		"ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "LIBTPU_INIT_ARGS": "--x --xla_tpu_use_enhanced_launch_barrier=false",
	}
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestRanksOnSeveralHostsFindEachOtherAndKeepTheUsersSettings(t *testing.T) {
	store := mapStore{}
	for _, rank := range "0123456" {
		store["host/"+string(rank)] = []byte(map[bool]string{true: "first", false: "second"}[rank < '4'])
	}
	world := World{Rank: 7, Size: 8, LocalRank: 3, LocalSize: 4, Store: store}
	got, err := v6eHost(4, world, map[string]string{portVariable: "9000", "CLOUD_TPU_TASK_ID": "1"}).rankEnvironment()
	if _, overrides := got["CLOUD_TPU_TASK_ID"]; err != nil || overrides || got["TPU_PROCESS_BOUNDS"] != "2,4,1" ||
		!strings.Contains(got["TPU_PROCESS_ADDRESSES"], "first:9003,second:9000,") {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestAHostWithTwoDevicesOnEachChipHasFourAxes(t *testing.T) {
	got, err := Host{TPUs: slices.Repeat([]string{"0x0076"}, 4)}.JobEnvironment(0, 0)
	if err != nil || got[topologyVariable] != "2,2,1,2" || got["WORLD_SIZE"] != "8" {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestMoreRanksThanDevicesIsAnErrorExceptOnTheCPU(t *testing.T) {
	host := v6eHost(4, World{Size: 8, LocalSize: 8}, nil)
	host.GPUs = 2
	for backend, want := range map[string]string{"tpu": "has 4 tpu devices", "cuda": "has 2 cuda devices"} {
		if _, err := host.join(backend); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", backend, err)
		}
	}
	if _, err := host.join("cpu"); err != nil {
		t.Error(err)
	}
}
