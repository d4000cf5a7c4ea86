package host

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"torchtpu-go/internal/cache"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newDisk(t *testing.T) *cache.Disk { return &cache.Disk{Folder: t.TempDir(), Limit: 1 << 20} }

func entriesOf(t *testing.T, disk *cache.Disk) int {
	summary, err := disk.Describe()
	must(t, err)
	return summary.Entries
}

// linked returns a new library that holds a value, with the linker's choice of build id.
func linked(t *testing.T, value, id string) string {
	path := filepath.Join(t.TempDir(), "plugin.so")
	command := exec.Command("cc", "-shared", "-Wl,--build-id="+id, "-o", path, "-xc", "-")
	command.Stdin = strings.NewReader("int value = " + value + ";")
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return path
}

func TestBuildsAreToldApartWhereverTheyAreInstalled(t *testing.T) {
	later := time.Now().Add(time.Hour)
	// Only a library with no usable id is read whole, and so has its checksum kept.
	for id, checksums := range map[string]int{"sha1": 0, "md5": 0, "none": 3, "0x00000000": 3} {
		disk, original, copied := newDisk(t), linked(t, "1", id), filepath.Join(t.TempDir(), "copy.so")
		content, err := os.ReadFile(original)
		must(t, err)
		must(t, os.WriteFile(copied, content, 0o600))
		first, same, other := buildOf(original, disk, later), buildOf(copied, disk, later), buildOf(linked(t, "2", id), disk, later)
		if first != same || first == other || entriesOf(t, disk) != checksums {
			t.Errorf("--build-id=%s gave %q, %q for a copy and %q for another, with %d entries", id, first, same, other, entriesOf(t, disk))
		}
	}
}

func TestAChecksumIsKeptUntilItsFileIsWritten(t *testing.T) {
	disk, path, later := newDisk(t), filepath.Join(t.TempDir(), "plugin.so"), time.Now().Add(time.Hour)
	install := func(content string) cache.Key {
		must(t, os.WriteFile(path, []byte(content), 0o600))
		must(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
		file, err := os.Open(path)
		must(t, err)
		defer file.Close()
		key, _ := checksumKey(file, later)
		return key
	}
	key := install("old")
	old := buildOf(path, disk, later)
	if kept := string(disk.Load(key)); kept != old {
		t.Errorf("%q was kept in place of %q", kept, old)
	}
	must(t, disk.Store(key, []byte("from the cache")))
	if got := buildOf(path, disk, later); got != "from the cache" {
		t.Errorf("the file was read again, and gave %q", got)
	}
	// The new content has the same inode, size and time of modification. The kernel's clock may need a tick to move on.
	for tries := 0; install("new") == key && tries < 300; tries++ {
		time.Sleep(10 * time.Millisecond)
	}
	if got := buildOf(path, disk, later); got == old || got != buildOf(path, newDisk(t), later) {
		t.Errorf("the new content gave %q", got)
	}
}

func TestTheChecksumOfAFileThatWasJustWrittenIsNotKept(t *testing.T) {
	disk, path, now := newDisk(t), filepath.Join(t.TempDir(), "plugin.so"), time.Now()
	must(t, os.WriteFile(path, []byte("new"), 0o600))
	if got := buildOf(path, disk, now); entriesOf(t, disk) != 0 || got != buildOf(path, disk, now.Add(time.Hour)) {
		t.Errorf("got %q and %d entries", got, entriesOf(t, disk))
	}
}
