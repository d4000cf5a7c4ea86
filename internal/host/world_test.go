package host

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

type sharedStore struct{ sync.Map }

func (s *sharedStore) Put(key string, value []byte) error { s.Store(key, value); return nil }

func (s *sharedStore) TryGet(key string) ([]byte, error) {
	value, _ := s.Load(key)
	bytes, _ := value.([]byte)
	return bytes, nil
}

const v5e, v5p, v6e, tpu7x, tpu8i = "0x0063", "0x0062", "0x006f", "0x0076", "0x0083"

func variables(text string) map[string]string {
	all := map[string]string{}
	for _, pair := range strings.Fields(text) {
		name, value, _ := strings.Cut(pair, "=")
		all[name] = value
	}
	return all
}

// platform is an imagined slice, and a job on it.
type platform struct {
	// source says where its presets, and the bounds that it should get, are written down.
	source          string
	pciID           string
	devices, hosts  int
	preset, gce     string
	chips           []int
	bounds, refusal string
}

func (p platform) start(libtpuArgs string) ([]map[string]string, []error) {
	size, store := p.hosts*len(p.chips), &sharedStore{}
	all, errs := make([]map[string]string, size), make([]error, size)
	var ranks sync.WaitGroup
	for rank := range size {
		h := Host{TPUs: slices.Repeat([]string{p.pciID}, p.devices), Environment: variables(p.preset)}
		h.Environment["LIBTPU_INIT_ARGS"] = libtpuArgs
		h.World = World{Rank: rank, Size: size, LocalRank: rank % len(p.chips), LocalSize: len(p.chips), Store: store}
		if p.hosts > 1 {
			h.World.Address, h.World.Metadata = p.hostOf(rank), p.gce
		}
		ranks.Add(1)
		go func() {
			defer ranks.Done()
			all[rank], errs[rank] = h.processEnvironment()
		}()
	}
	ranks.Wait()
	return all, errs
}

func (p platform) hostOf(rank int) string {
	if p.hosts == 1 {
		return "localhost"
	}
	return fmt.Sprint("10.0.0.", rank/len(p.chips))
}

const (
	googles = "; bounds from torch_tpu, csrc/common/tpu_hardware.cc"
	onGKE   = "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost TPU_HOST_BOUNDS=1,1,1 TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 " +
		"TPU_PROCESS_ADDRESSES=localhost:8471 TPU_PROCESS_PORT=8471 "
	gkeSource = "GKE's variables as jax/_src/clusters/cloud_tpu_cluster.py reads them"
	gceSource = "GCE's tpu-env as pytorch/xla's torch_xla/_internal/tpu.py reads it"
)

var (
	four, eight = []int{0, 1, 2, 3}, []int{0, 1, 2, 3, 4, 5, 6, 7}
	platforms   = map[string]platform{
		"Kaggle's v5e-8": {
			source: "Kaggle/docker-python, tpu/Dockerfile" + googles,
			pciID:  v5e, devices: 8, hosts: 1, preset: "TPU_PROCESS_ADDRESSES=local TPU_ACCELERATOR_TYPE=v3-8", chips: eight, bounds: "2,4,1",
		},
		"v6e-4 on GCE": {source: "GCE presets nothing" + googles, pciID: v6e, devices: 4, hosts: 1, chips: four, bounds: "2,2,1"},
		"v6e-4 on GKE": {source: gkeSource + googles, pciID: v6e, devices: 4, hosts: 1, preset: onGKE + "TPU_TOPOLOGY=2x2", chips: four, bounds: "2,2,1"},
		"tpu7x on GKE": {
			source: gkeSource + googles, pciID: tpu7x, devices: 8, hosts: 1, preset: onGKE + "TPU_TOPOLOGY=2x2x1", chips: eight, bounds: "2,2,1,2",
		},
		"four hosts of tpu7x on GKE": {
			source: gkeSource, pciID: tpu7x, devices: 8, hosts: 4, preset: onGKE + "TPU_HOST_BOUNDS=1,1,4", chips: eight, bounds: "2,2,4,2",
		},
		"half of a v6e-8": {
			source: "the user's list" + googles,
			pciID:  v6e, devices: 8, hosts: 1, preset: "TPU_VISIBLE_CHIPS=4,5,6,7 TPU_TOPOLOGY=2x4 CLOUD_TPU_TASK_ID=0", chips: []int{4, 5, 6, 7}, bounds: "2,2,1",
		},
		"two chips of a v5p-8": {source: "GCE presets nothing" + googles, pciID: v5p, devices: 4, hosts: 1, chips: []int{0, 1}, bounds: "1,2,1"},
		"a host of TPU 8i":     {source: "GCE presets nothing" + googles, pciID: tpu8i, devices: 8, hosts: 1, chips: eight, bounds: "4,1,1,2"},
		"a 4x4x16 of v5p": {
			source: gceSource, pciID: v5p, devices: 4, hosts: 64, chips: four, bounds: "4,4,16",
			gce: "ACCELERATOR_TYPE: 'v5p-512'\nCHIPS_PER_HOST_BOUNDS: '2,2,1'\nHOST_BOUNDS: '2,2,16'\n",
		},
		"the user's shape": {
			source: "docs/distributed.md", pciID: v6e, devices: 4, hosts: 2, preset: "TORCH_TPU_TOPOLOGY=4x2x1 TPU_TOPOLOGY=2x4", chips: four, bounds: "4,2,1",
		},
		"256 chips of no known shape": {pciID: v5p, devices: 4, hosts: 64, chips: four, refusal: "set TORCH_TPU_TOPOLOGY"},
		"too few visible chips":       {pciID: v6e, devices: 4, hosts: 1, preset: "TPU_VISIBLE_CHIPS=0,1", chips: four, refusal: "names 2 chips"},
		"one chip for all ranks":      {pciID: v6e, devices: 4, hosts: 1, preset: "TPU_VISIBLE_CHIPS=3", chips: four, refusal: "the same chip"},
	}
	// The second is what jax/_src/cloud_tpu_init.py leaves after `import jax`.
	libtpuArgs = []string{"--x=1", "--x=1 " + launchBarrier + "=true"}
)

func wanted(rank, chip int, bounds string, addresses []string) map[string]string {
	one := "1" + strings.Repeat(",1", strings.Count(bounds, ","))
	want := variables(fmt.Sprintf("CLOUD_TPU_TASK_ID=%d TPU_VISIBLE_CHIPS=%d TPU_VISIBLE_DEVICES=%[2]d TPU_PROCESS_BOUNDS=%s TPU_HOST_BOUNDS=%[3]s "+
		"TPU_CHIPS_PER_PROCESS_BOUNDS=%s TPU_CHIPS_PER_HOST_BOUNDS=%[4]s TPU_PROCESS_ADDRESSES=%s TPU_PROCESS_PORT=%d ALLOW_MULTIPLE_LIBTPU_LOAD=1",
		rank, chip, bounds, one, strings.Join(addresses, ","), 8070+chip))
	want["LIBTPU_INIT_ARGS"] = "--x=1 --xla_tpu_use_enhanced_launch_barrier=false"
	if want["SKIP_MEGASCALE_PJRT_CLIENT"] = "true"; len(addresses) > 1 {
		want["LIBTPU_INIT_ARGS"] += " --slicebuilder_use_insecure_grpc=true --undefok=slicebuilder_use_insecure_grpc"
	}
	return want
}

func TestTheUsersOwnFlagsForConnectionsStand(t *testing.T) {
	const barrier = " " + launchBarrier + "=false"
	for users, added := range map[string]string{
		"--slicebuilder_use_insecure_grpc=false": barrier,
		"--noslicebuilder_use_insecure_grpc":     barrier,
		"--undefok=a,b":                          barrier + " --slicebuilder_use_insecure_grpc=true --undefok=slicebuilder_use_insecure_grpc,a,b",
	} {
		if got := libtpuFlags(users, 4); got != users+added {
			t.Errorf("%s became %s", users, got)
		}
	}
}

func TestEveryRankGetsItsOwnVariables(t *testing.T) {
	for name, p := range platforms {
		var addresses []string
		for rank := range p.hosts * len(p.chips) {
			addresses = append(addresses, fmt.Sprintf("%s:%d", p.hostOf(rank), 8070+p.chips[rank%len(p.chips)]))
		}
		for _, args := range libtpuArgs {
			all, errs := p.start(args)
			for rank, got := range all {
				isRight := errs[rank] == nil && maps.Equal(got, wanted(rank, p.chips[rank%len(p.chips)], p.bounds, addresses))
				if p.refusal != "" {
					isRight = errs[rank] != nil && strings.Contains(errs[rank].Error(), p.refusal)
				}
				if !isRight {
					t.Fatalf("%s (%s): rank %d got %v, %v", name, p.source, rank, got, errs[rank])
				}
			}
		}
	}
}

// The bounds are those with which pytorch/xla's torch_xla/_internal/tpu.py takes one chip.
func TestTwoLoneProcessesOnAHostOfALargeSliceTakeAChipEachAndWaitForNobody(t *testing.T) {
	for chip, visible := range []string{"", "TPU_VISIBLE_CHIPS=1"} {
		for _, args := range libtpuArgs {
			preset := variables(onGKE + "TPU_WORKER_ID=3 TPU_WORKER_HOSTNAMES=a,b,c,d TPU_HOST_BOUNDS=2,2,1 " + visible)
			preset["LIBTPU_INIT_ARGS"] = args
			got, err := Host{TPUs: slices.Repeat([]string{v6e}, 4), Environment: preset}.processEnvironment()
			want := wanted(0, chip, "1,1,1", []string{fmt.Sprint("localhost:", 8070+chip)})
			want["TPU_WORKER_ID"], want["TPU_WORKER_HOSTNAMES"] = "0", "localhost"
			if err != nil || !maps.Equal(got, want) {
				t.Errorf("got %v, %v", got, err)
			}
		}
	}
}

func TestALauncherIsToldOfEveryDevice(t *testing.T) {
	got, err := Host{TPUs: slices.Repeat([]string{tpu7x}, 8), Environment: variables(portVariable + "=9000")}.JobEnvironment(0, 0)
	if err != nil || got[topologyVariable] != "2,2,1,2" || got["WORLD_SIZE"] != "8" || !strings.HasSuffix(got[addressesVariable], ",localhost:9007") {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestMoreRanksThanDevicesIsAnErrorExceptOnTheCPU(t *testing.T) {
	host := Host{TPUs: slices.Repeat([]string{v6e}, 4), GPUs: 2, World: World{Size: 8, LocalSize: 8}}
	for backend, want := range map[string]string{"tpu": "has 4 tpu devices", "cuda": "has 2 cuda devices"} {
		if _, err := host.join(backend); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", backend, err)
		}
	}
	if _, err := host.join("cpu"); err != nil {
		t.Error(err)
	}
}

func TestAStartThatHangsSaysWhatItWaitsFor(t *testing.T) {
	reader, writer := io.Pipe()
	defer func(p time.Duration, w io.Writer) { patience, notices = p, w }(patience, notices)
	patience, notices = 0, writer
	text := make([]byte, 1024)
	explainingDelay(Host{World: World{Rank: 3, Size: 4}}.startingCause(), func() { _, _ = reader.Read(text) })
	if !strings.Contains(string(text), "rank 3 still waits") {
		t.Errorf("it said %s", text)
	}
}
