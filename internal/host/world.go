package host

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/tpus"
)

const (
	topologyVariable  = "TORCH_TPU_TOPOLOGY"
	addressesVariable = "TORCH_TPU_SLICEBUILDER_ADDRESSES"
	portVariable      = "TORCH_TPU_BASE_PORT"
	launchBarrier     = "--xla_tpu_use_enhanced_launch_barrier"
	joinTimeout       = 10 * time.Minute
)

// World is this process's place in a job with one process for each chip. Its Size is zero outside one.
type World struct {
	Rank      int `json:"rank"`
	Size      int `json:"size"`
	LocalRank int `json:"local_rank"`
	LocalSize int `json:"local_size"`
	// Store is torch's.
	Store pjrt.Store `json:"-"`
}

// localDevices returns how many ranks a host of a backend can serve.
func (h Host) localDevices(backend string) int {
	if backend == "cuda" {
		return h.GPUs
	}
	// A chip with two devices may show on the bus once, or once for each. Such a host has four chips.
	if g := tpus.WithPCIID(cmp.Or(h.TPUs...)); g != nil && len(h.TPUs) <= 4 {
		return len(h.TPUs) * g.Devices
	}
	return len(h.TPUs)
}

func (h Host) requireDevices(backend string, ranks int) error {
	if have := h.localDevices(backend); ranks > have {
		return fmt.Errorf("%d ranks were started on this host, which has %d %s devices: start at most one for each, "+
			"or set TORCH_TPU_BACKEND=cpu", ranks, have, backend)
	}
	return nil
}

// topology returns libtpu's bounds for a job, such as "2,2,1".
func (h Host) topology(ranks int) (string, error) {
	if named := h.setting(topologyVariable); named != "" {
		return strings.NewReplacer("x", ",", " ", "").Replace(strings.ToLower(named)), nil
	}
	if g := tpus.WithPCIID(cmp.Or(h.TPUs...)); g != nil {
		for _, s := range g.Slices() {
			if bounds := slices.Concat(s.Shape, []int{1})[:3]; s.Ranks() == ranks && g.Devices > 1 {
				return tpus.Joined(append(bounds, g.Devices), ","), nil
			} else if s.Ranks() == ranks {
				return tpus.Joined(bounds, ","), nil
			}
		}
	}
	return "", fmt.Errorf("no usual slice of this TPU has %d devices: start one rank for each, or set %s, such as to 2,2,1", ranks, topologyVariable)
}

// addresses returns one host:port for each rank, given each one's host.
func (h Host) addresses(hosts func() ([]string, error)) (string, error) {
	if named := h.setting(addressesVariable); named != "" {
		return named, nil
	}
	base, err := strconv.ParseUint(cmp.Or(h.setting(portVariable), "8070"), 10, 16)
	if err != nil {
		return "", fmt.Errorf("%s=%q is not understood: set it to a port number", portVariable, h.setting(portVariable))
	}
	names, err := hosts()
	taken, addresses := map[string]uint64{}, make([]string, len(names))
	for rank, name := range names {
		addresses[rank] = fmt.Sprintf("%s:%d", name, base+taken[name])
		taken[name]++
	}
	return strings.Join(addresses, ","), err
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
	perNode = cmp.Or(perNode, h.localDevices("tpu"))
	if err := h.requireDevices("tpu", perNode); err != nil {
		return nil, err
	}
	topology, err := h.topology(len(workers) * perNode)
	if err != nil {
		return nil, err
	}
	addresses, err := h.addresses(func() (hosts []string, _ error) {
		for _, worker := range workers {
			hosts = append(hosts, slices.Repeat([]string{strings.TrimSpace(worker)}, perNode)...)
		}
		return hosts, nil
	})
	return map[string]string{"WORLD_SIZE": fmt.Sprint(len(workers) * perNode), topologyVariable: topology, addressesVariable: addresses}, err
}

// hosts asks every rank for its host's name.
func (w World) hosts() ([]string, error) {
	hosts := slices.Repeat([]string{"localhost"}, w.Size)
	if w.LocalSize == w.Size {
		return hosts, nil
	}
	name, err := os.Hostname()
	if err == nil {
		err = w.Store.Put(fmt.Sprint("host/", w.Rank), []byte(name))
	}
	for rank := 0; rank < w.Size && err == nil; rank++ {
		var host []byte
		host, err = pjrt.Await(w.Store, fmt.Sprint("host/", rank), joinTimeout)
		hosts[rank] = string(host)
	}
	return hosts, err
}

// rankEnvironment returns what must be added to the environment for libtpu to give this rank one device.
func (h Host) rankEnvironment() (map[string]string, error) {
	w := h.World
	topology, err := h.topology(w.Size)
	if bounds := h.setting("TPU_PROCESS_BOUNDS"); bounds != "" {
		topology, err = bounds, nil
	}
	if err != nil {
		return nil, err
	}
	addresses := h.setting("TPU_PROCESS_ADDRESSES")
	if addresses == "" {
		addresses, err = h.addresses(w.hosts)
		if err != nil {
			return nil, err
		}
	}
	each := strings.Split(addresses, ",")
	if len(each) != w.Size {
		return nil, fmt.Errorf("the job has %d ranks, but %d addresses are set: %s", w.Size, len(each), addresses)
	}
	one, chip := "1"+strings.Repeat(",1", strings.Count(topology, ",")), fmt.Sprint(w.LocalRank)
	chip = cmp.Or(h.setting("TPU_VISIBLE_CHIPS"), h.setting("TPU_VISIBLE_DEVICES"), chip)
	added := map[string]string{
		"CLOUD_TPU_TASK_ID": fmt.Sprint(w.Rank), "TPU_VISIBLE_DEVICES": chip, "TPU_VISIBLE_CHIPS": chip,
		"TPU_PROCESS_BOUNDS": topology, "TPU_HOST_BOUNDS": topology,
		"TPU_CHIPS_PER_PROCESS_BOUNDS": one, "TPU_CHIPS_PER_HOST_BOUNDS": one,
		"TPU_PROCESS_ADDRESSES": addresses, "TPU_PROCESS_PORT": each[w.Rank][strings.LastIndex(each[w.Rank], ":")+1:],
		"ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
	}
	for name := range added {
		if h.setting(name) != "" {
			delete(added, name)
		}
	}
	// With the barrier, ranks that launch different programs between collectives hang.
	if flags := h.setting("LIBTPU_INIT_ARGS"); !strings.Contains(flags, launchBarrier) {
		added["LIBTPU_INIT_ARGS"] = strings.TrimSpace(flags + " " + launchBarrier + "=false")
	}
	return added, nil
}

// join prepares a backend to give this rank one device, and returns the options that its client needs.
func (h Host) join(backend string) (map[string]any, error) {
	w := h.World
	if w.Size < 2 || backend != "tpu" && backend != "cuda" {
		return nil, nil
	}
	if err := h.requireDevices(backend, max(w.LocalSize, w.LocalRank+1)); err != nil {
		return nil, err
	}
	if backend == "cuda" {
		return map[string]any{"num_nodes": w.Size, "node_id": w.Rank, "visible_devices": []int{w.LocalRank}}, nil
	}
	added, err := h.rankEnvironment()
	for name, value := range added {
		_ = os.Setenv(name, value)
	}
	return nil, err
}
