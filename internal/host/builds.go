package host

import (
	"bytes"
	"debug/elf"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"syscall"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/canon"
)

// buildOf tells builds of a plugin apart, wherever and whenever they were installed. A plugin has hundreds
// of megabytes, so it is read whole only if its linker gave it no id and the cache has no checksum of it.
func buildOf(path string, disk *cache.Disk, now time.Time) string {
	file, err := os.Open(path)
	if err != nil {
		return path
	}
	defer file.Close()
	if id := buildID(file); id != nil {
		return fmt.Sprintf("build id %x", id)
	}
	key, isLasting := checksumKey(file, now)
	if isLasting {
		if known := disk.Load(key); known != nil {
			return string(known)
		}
	}
	hash := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	size, err := io.Copy(hash, file)
	checksum := fmt.Sprint(size, hash.Sum32())
	if isLasting && err == nil {
		// A folder that cannot be written is reported when the first executable is stored.
		_ = disk.Store(key, []byte(checksum))
	}
	return checksum
}

// buildID returns the id that a linker gave an ELF file, or nil.
func buildID(file io.ReaderAt) []byte {
	library, err := elf.NewFile(file)
	if err != nil {
		return nil
	}
	section := library.Section(".note.gnu.build-id")
	if section == nil {
		return nil
	}
	// The note holds three words, which give two lengths and its type, then its owner's name, and then the id.
	const words, owner = 12, "GNU\x00"
	// A shorter id is a placeholder that was given to the linker, and no hash of the content.
	const shortest = 8
	note, err := section.Data()
	if err != nil || len(note) < words {
		return nil
	}
	if id, isGNU := bytes.CutPrefix(note[words:], []byte(owner)); isGNU && len(id) >= shortest {
		return id
	}
	return nil
}

// fileState stands for a file's content without reading it. An installer may keep the size and set the time of
// modification back, but the kernel alone sets the time of the last change, and does so at each write.
type fileState struct {
	// Device and inode numbers hold only on one machine until it restarts, and a cache may serve many machines.
	boot                    string
	device, inode           uint64
	size, modified, changed int64
}

var fileStates canon.Encoder[fileState]

// A file system may round its times by this much, so a file that changed more recently could change again unseen.
const coarsestFileTime = 2 * time.Second

// checksumKey returns the key under which a file's checksum is kept, and whether any write would change that key.
func checksumKey(file *os.File, now time.Time) (key cache.Key, isLasting bool) {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	info, err := file.Stat()
	if bootErr != nil || err != nil {
		return key, false
	}
	stat := info.Sys().(*syscall.Stat_t)
	state := fileState{string(boot), stat.Dev, stat.Ino, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano()}
	return cache.NewKey("checksum", string(fileStates.Append(nil, &state))), now.Sub(time.Unix(0, state.changed)) > coarsestFileTime
}
