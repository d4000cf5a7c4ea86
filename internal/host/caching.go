package host

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/pjrt"
)

const defaultCacheLimit = 4 << 30

// Disk returns the cache that the host asks for, without touching it, or nil if it is off.
func (h Host) Disk() (*cache.Disk, error) {
	folder := cmp.Or(h.setting("TORCH_TPU_CACHE_DIR"), h.setting("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"), h.DefaultCache)
	if folder == "" || strings.EqualFold(folder, "off") {
		return nil, nil
	}
	if rest, isInHome := strings.CutPrefix(folder, "~/"); isInHome {
		folder = filepath.Join(h.Environment["HOME"], rest)
	}
	// The script may change its working folder.
	folder, err := filepath.Abs(folder)
	if err != nil {
		return nil, err
	}
	limit, err := h.Size("TORCH_TPU_CACHE_LIMIT", defaultCacheLimit)
	if err != nil {
		return nil, err
	}
	shared, err := h.Keyword("TORCH_TPU_CACHE_SHARED", "no", "yes")
	return &cache.Disk{Folder: folder, Limit: int64(limit), IsShared: shared == "yes"}, err
}

var cpuDescription = regexp.MustCompile(`(?m)^(?:model name|flags|Features|CPU part)\s*:.*$`)

// identity is all that an executable depends on, other than what the plugin is given to compile.
type identity struct {
	version, plugin, platform, kind string
	devices                         int
	xlaFlags, libtpuFlags           []string
	// topology holds the variables from which libtpu takes the shape of the slice, and ranks the size of the job.
	topology  map[string]string
	ranks     int
	processor []string
	// libraries holds the versions of NVIDIA's wheels, whose kernels an executable for a GPU names.
	libraries map[string]string
}

var topologyVariables = []string{
	"TPU_ACCELERATOR_TYPE", "TPU_TOPOLOGY", "TPU_TOPOLOGY_WRAP", "TPU_MEGACORE",
	"TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS",
}

var identities canon.Encoder[identity]

// Identity returns what encodes the identity of a client, as a part of the keys on an open disk. The variables
// are read at once, as the plugin has just read them. The slow rest may run on any goroutine.
func (h Host) Identity(client *pjrt.Client, isOnHost bool, disk *cache.Disk) func() string {
	id := identity{
		version: h.Version, platform: client.Platform,
		kind: client.Devices[0].Kind, devices: len(client.Devices),
		// Joining a job adds to the variables that the process began with.
		xlaFlags: flagsThatMatter(pjrt.Getenv("XLA_FLAGS")), libtpuFlags: flagsThatMatter(pjrt.Getenv("LIBTPU_INIT_ARGS")),
		topology: map[string]string{}, ranks: h.World.Size,
	}
	if client.Platform == "cuda" {
		id.libraries = h.Wheels
	}
	for _, name := range topologyVariables {
		id.topology[name] = pjrt.Getenv(name)
	}
	return func() string {
		id.plugin = buildOf(client.PluginPath(), disk, time.Now())
		if isOnHost {
			// The CPU compiler uses every instruction that this processor has.
			text, _ := os.ReadFile("/proc/cpuinfo")
			id.processor = slices.Compact(slices.Sorted(slices.Values(cpuDescription.FindAllString(string(text), -1))))
		}
		return string(identities.Append(nil, &id))
	}
}

func flagsThatMatter(flags string) []string {
	// XLA reads a value with no leading dash as the name of a file of flags.
	if text, err := os.ReadFile(flags); err == nil {
		flags = string(text)
	}
	return slices.DeleteFunc(strings.Fields(flags), func(flag string) bool { return strings.HasPrefix(flag, "--xla_dump_") })
}
