package host

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/tpus"
)

const (
	addressesVariable = "TORCH_TPU_SLICEBUILDER_ADDRESSES"
	portVariable      = "TORCH_TPU_BASE_PORT"
	launchBarrier     = "--xla_tpu_use_enhanced_launch_barrier"
	plainConnections  = "slicebuilder_use_insecure_grpc"
	joinTimeout       = 10 * time.Minute
)

// World is this process's place in a job with one process for each chip. Its Size is zero outside one.
type World struct {
	Rank      int `json:"rank"`
	Size      int `json:"size"`
	LocalRank int `json:"local_rank"`
	LocalSize int `json:"local_size"`
	// These are set for a job on several hosts with TPUs: the address by which this host reaches the others, and
	// GCE's description of the slice, if there is one.
	Address  string `json:"address"`
	Metadata string `json:"metadata"`
	// Store is torch's.
	Store pjrt.Store `json:"-"`
}

// requireDevices passes if no TPU is recognised, since that backend must then have been forced.
func (h Host) requireDevices(backend string, ranks int) error {
	have := map[string]int{"cuda": h.GPUs, "tpu": cmp.Or(len(h.TPUs), ranks)}[backend]
	if ranks > have {
		return fmt.Errorf("%d ranks were started on this host, which has %d %s devices: start at most one for each, "+
			"or set TORCH_TPU_BACKEND=cpu", ranks, have, backend)
	}
	return nil
}

// visibleChips returns the devices that the user or the platform has named, if any.
func (h Host) visibleChips() []int {
	return numbersIn(cmp.Or(h.setting("TPU_VISIBLE_CHIPS"), h.setting("TPU_VISIBLE_DEVICES")))
}

// chip returns this process's device. A list of one is its own, as some launchers set it for each process. A longer
// list is for the whole host.
func (h Host) chip() (int, error) {
	w, visible := h.World, h.visibleChips()
	switch {
	case len(visible) == 0:
		return w.LocalRank, nil
	case len(visible) == 1:
		return visible[0], nil
	case len(visible) < max(w.LocalSize, w.LocalRank+1):
		return 0, fmt.Errorf("%d ranks were started on this host, but TPU_VISIBLE_CHIPS or TPU_VISIBLE_DEVICES names %d chips", w.LocalSize, len(visible))
	}
	return visible[w.LocalRank], nil
}

// address gives each device of a host its own port, so that jobs which share a host do not collide.
func (h Host) address(host string, chip int) (string, error) {
	base, err := strconv.ParseUint(cmp.Or(h.setting(portVariable), "8070"), 10, 16)
	if err != nil {
		return "", fmt.Errorf("%s=%q is not understood: set it to a port number", portVariable, h.setting(portVariable))
	}
	return net.JoinHostPort(host, strconv.Itoa(int(base)+chip)), nil
}

// JobEnvironment returns the variables that a launcher passes to every rank. Zero stands for all the
// hosts that TPU_WORKER_HOSTNAMES names, and for all the devices of each.
func (h Host) JobEnvironment(nodes, perNode int) (map[string]string, error) {
	if len(h.TPUs) == 0 {
		return map[string]string{"WORLD_SIZE": fmt.Sprint(max(nodes, 1) * max(perNode, 1))}, nil
	}
	workers := strings.Split(cmp.Or(h.setting("TPU_WORKER_HOSTNAMES"), "localhost"), ",")
	if nodes != 0 && nodes != len(workers) {
		return nil, fmt.Errorf("nnodes is %d, but TPU_WORKER_HOSTNAMES names %d hosts", nodes, len(workers))
	}
	h.World.LocalSize = cmp.Or(perNode, len(h.visibleChips()), len(h.TPUs))
	if err := h.requireDevices("tpu", h.World.LocalSize); err != nil {
		return nil, err
	}
	var addresses []string
	for _, worker := range workers {
		for rank := range h.World.LocalSize {
			if visible := h.visibleChips(); len(visible) >= h.World.LocalSize {
				rank = visible[rank]
			}
			address, err := h.address(strings.TrimSpace(worker), rank)
			if err != nil {
				return nil, err
			}
			addresses = append(addresses, address)
		}
	}
	topology, err := h.topology(len(addresses), len(workers) == 1)
	return map[string]string{
		"WORLD_SIZE": fmt.Sprint(len(addresses)), topologyVariable: topology,
		addressesVariable: cmp.Or(h.setting(addressesVariable), strings.Join(addresses, ",")),
	}, err
}

// addresses has every rank publish its own, unless the user has listed them.
func (h Host) addresses(chip int) ([]string, error) {
	w := h.World
	if named := h.setting(addressesVariable); named != "" {
		each := strings.Split(strings.ReplaceAll(named, " ", ""), ",")
		if len(each) != w.Size {
			return nil, fmt.Errorf("the job has %d ranks, but %s has %d addresses", w.Size, addressesVariable, len(each))
		}
		return each, nil
	}
	own, err := h.address(cmp.Or(w.Address, "localhost"), chip)
	if err == nil {
		err = w.Store.Put(fmt.Sprint("address/", w.Rank), []byte(own))
	}
	each := make([]string, w.Size)
	for rank := 0; rank < w.Size && err == nil; rank++ {
		var address []byte
		explainingDelay(fmt.Sprintf("rank %d waits for rank %d to use tpu for the first time", w.Rank, rank), func() {
			address, err = pjrt.Await(w.Store, fmt.Sprint("address/", rank), joinTimeout)
		})
		if other := slices.Index(each, string(address)); other >= 0 && err == nil {
			err = fmt.Errorf("ranks %d and %d were given the same chip: unset TPU_VISIBLE_CHIPS, or have it name a chip for each rank", other, rank)
		}
		each[rank] = string(address)
	}
	return each, err
}

var barrierFlag = regexp.MustCompile(launchBarrier + `\S*`)

// libtpuFlags adds ours to the user's.
func libtpuFlags(users string, ranks int) string {
	// With the barrier, ranks that launch different programs between collectives hang. Importing JAX turns it on.
	flags := append(strings.Fields(barrierFlag.ReplaceAllString(users, "")), launchBarrier+"=false")
	if ranks < 2 || strings.Contains(users, plainConnections) {
		return strings.Join(flags, " ")
	}
	// The ranks' handshake hangs on GKE and GCE if it authenticates. They are no more exposed without it than torch's store is.
	// A libtpu that lacks the flag is to ignore it, and only the last list of such flags counts.
	ignored := []string{plainConnections}
	for _, flag := range flags {
		if names, isList := strings.CutPrefix(strings.TrimLeft(flag, "-"), "undefok="); isList {
			ignored = append(ignored, names)
		}
	}
	return strings.Join(append(flags, "--"+plainConnections+"=true", "--undefok="+strings.Join(ignored, ",")), " ")
}

// processEnvironment returns the variables with which libtpu gives this process one device. Platforms preset
// several of them for a whole host, so they all overwrite what is there.
func (h Host) processEnvironment() (map[string]string, error) {
	w, wiring := h.World, h.wiring()
	chip, err := h.chip()
	if err != nil {
		return nil, err
	}
	bounds, _ := wiring.Bounds(nil, 1)
	one := tpus.Joined(slices.Repeat([]int{1}, len(bounds)), ",")
	topology, addresses := one, []string{""}
	if w.Size < 2 {
		addresses[0], err = h.address("localhost", chip)
	} else if topology, err = h.topology(w.Size, w.LocalSize == w.Size); err == nil {
		one = "1" + strings.Repeat(",1", strings.Count(topology, ","))
		addresses, err = h.addresses(chip)
	}
	if err != nil {
		return nil, err
	}
	own := addresses[w.Rank]
	variables := map[string]string{
		"CLOUD_TPU_TASK_ID": fmt.Sprint(w.Rank), "TPU_VISIBLE_DEVICES": fmt.Sprint(chip), "TPU_VISIBLE_CHIPS": fmt.Sprint(chip),
		"TPU_PROCESS_BOUNDS": topology, "TPU_HOST_BOUNDS": topology,
		"TPU_CHIPS_PER_PROCESS_BOUNDS": one, "TPU_CHIPS_PER_HOST_BOUNDS": one,
		"TPU_PROCESS_ADDRESSES": strings.Join(addresses, ","), "TPU_PROCESS_PORT": own[strings.LastIndex(own, ":")+1:],
		"ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
		"LIBTPU_INIT_ARGS":           libtpuFlags(h.setting("LIBTPU_INIT_ARGS"), w.Size),
		// A job of ours never spans slices. GKE may still set the variables for that, and libtpu would wait for the others.
		"SKIP_MEGASCALE_PJRT_CLIENT": "true",
	}
	if w.Size < 2 {
		// Otherwise the host of a larger slice would wait for the others.
		variables["TPU_WORKER_ID"], variables["TPU_WORKER_HOSTNAMES"] = "0", "localhost"
	}
	return variables, nil
}

// join prepares a backend to give this process one device, and returns the options that its client needs.
func (h Host) join(backend string) (map[string]any, error) {
	w := h.World
	chips, err := h.Keyword("TORCH_TPU_CHIPS", "one", "all")
	if err != nil || backend != "tpu" && backend != "cuda" || w.Size < 2 && (backend == "cuda" || chips == "all") {
		return nil, err
	}
	if err := h.requireDevices(backend, max(w.LocalSize, w.LocalRank+1)); err != nil {
		return nil, err
	}
	if backend == "cuda" {
		return map[string]any{"num_nodes": w.Size, "node_id": w.Rank, "visible_devices": []int{w.LocalRank}}, nil
	}
	variables, err := h.processEnvironment()
	for name, value := range variables {
		_ = os.Setenv(name, value)
	}
	return nil, err
}
