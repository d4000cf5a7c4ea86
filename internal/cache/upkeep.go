package cache

import (
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"
)

// Only files with such a name are ever counted or deleted.
var ownName = regexp.MustCompile(`^([0-9a-f]{64})(\.torchtpu(?:-lock|-part\d+)?)$`)

// Summary describes a folder after some upkeep.
type Summary struct {
	Folder  string `json:"folder"`
	Limit   int64  `json:"limit"`
	Entries int    `json:"entries"`
	Bytes   int64  `json:"bytes"`
	Removed int    `json:"removed"`
	// Damaged names the entries that Verify could not read.
	Damaged []string `json:"damaged"`
}

type file struct {
	fs.FileInfo
	key     Key
	isEntry bool
}

// files lists the cache's own files, most recently used first.
func (d *Disk) files() (files []file, err error) {
	items, err := os.ReadDir(d.Folder)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, item := range items {
		// Another process may have removed the file since it was listed.
		if parts := ownName.FindStringSubmatch(item.Name()); parts != nil && item.Type().IsRegular() {
			if info, err := item.Info(); err == nil {
				key, _ := hex.DecodeString(parts[1])
				files = append(files, file{info, Key(key), parts[2] == entrySuffix})
			}
		}
	}
	slices.SortFunc(files, func(a, b file) int { return b.ModTime().Compare(a.ModTime()) })
	return files, nil
}

// sweep removes the files that drops chooses, and sums up the rest.
func (d *Disk) sweep(drops func(file) bool) (Summary, error) {
	summary := Summary{Folder: d.Folder, Limit: d.Limit, Damaged: []string{}}
	files, err := d.files()
	for _, f := range files {
		if !drops(f) {
			if f.isEntry {
				summary.Entries, summary.Bytes = summary.Entries+1, summary.Bytes+f.Size()
			}
		} else if failure := os.Remove(filepath.Join(d.Folder, f.Name())); failure == nil {
			summary.Removed++
		} else if !errors.Is(failure, fs.ErrNotExist) {
			err = failure
		}
	}
	return summary, err
}

func (d *Disk) Describe() (Summary, error) { return d.sweep(func(file) bool { return false }) }

func (d *Disk) Clear() (Summary, error) { return d.sweep(func(file) bool { return true }) }

// Prune drops the least recently used entries beyond the limit, and what killed processes left.
func (d *Disk) Prune() (Summary, error) {
	var total int64
	return d.sweep(func(f file) bool {
		if !f.isEntry {
			return time.Since(f.ModTime()) > longestClaim
		}
		total += f.Size()
		return total > d.Limit
	})
}

// Verify reads every entry, and changes nothing.
func (d *Disk) Verify() (Summary, error) {
	var damaged []string
	summary, err := d.sweep(func(f file) bool {
		if f.isEntry {
			if _, err := d.read(f.key); err != nil && !errors.Is(err, fs.ErrNotExist) {
				damaged = append(damaged, f.Name())
			}
		}
		return false
	})
	summary.Damaged = append(summary.Damaged, damaged...)
	return summary, err
}
