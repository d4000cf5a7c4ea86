package host

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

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
	processor                       []string
}

var identities canon.Encoder[identity]

// Identity encodes the identity of a client, as a part of the keys on disk.
func (h Host) Identity(client *pjrt.Client) string {
	id := identity{
		version: h.Version, plugin: checksumOf(client.PluginPath()), platform: client.Platform,
		kind: client.Devices[0].Kind, devices: len(client.Devices),
		xlaFlags: flagsThatMatter(h.Environment["XLA_FLAGS"]), libtpuFlags: flagsThatMatter(h.Environment["LIBTPU_INIT_ARGS"]),
	}
	if client.Platform == "cpu" {
		// The CPU compiler uses every instruction that this processor has.
		text, _ := os.ReadFile("/proc/cpuinfo")
		id.processor = slices.Compact(slices.Sorted(slices.Values(cpuDescription.FindAllString(string(text), -1))))
	}
	return string(identities.Append(nil, &id))
}

func flagsThatMatter(flags string) []string {
	// XLA reads a value with no leading dash as the name of a file of flags.
	if text, err := os.ReadFile(flags); err == nil {
		flags = string(text)
	}
	return slices.DeleteFunc(strings.Fields(flags), func(flag string) bool { return strings.HasPrefix(flag, "--xla_dump_") })
}

// checksumOf tells builds of a plugin apart, wherever and whenever they were installed.
func checksumOf(path string) string {
	file, err := os.Open(path)
	if err != nil {
		return path
	}
	defer file.Close()
	hash := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	size, _ := io.Copy(hash, file)
	return fmt.Sprint(size, hash.Sum32())
}
