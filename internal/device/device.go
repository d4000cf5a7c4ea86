// Package device runs launches. It decides nothing about them, other than when each is issued, and what becomes of one
// that cannot run.
package device

import (
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/tape"
)

// Device is where launches and transfers go: a Queue, or a Dry run in front of one.
type Device interface {
	// Submit is shown each launch as it is cut, and starts any compile. Those that it keeps run once the Queue is
	// issued their batch. It needs the recording lock, and may not panic.
	Submit(*outcome.Launch) Submitted
	// Merge puts a launch in the place of its parts, if they are all still held. It needs the recording lock.
	Merge(*outcome.Launch) (_ Submitted, isMerged bool)
	// Reserve fails unless new storages fit beside those that PyTorch holds.
	Reserve(bytes, held int) error
	// Spare returns the most for which Reserve would succeed.
	Spare(held int) int
	// Upload fills a new cell with row-major data.
	Upload(c *tape.Cell, data []byte) error
	// Download copies the leading corner of a cell. The launch that fills it must have ended, and its flags have been applied.
	Download(c *tape.Cell, t hlo.Type, data []byte) error
	// MakesUp reports whether Download gives zeros in place of a cell's content.
	MakesUp(c *tape.Cell) bool
}

// Submitted holds a launch's executable, if it is to run one, and says whether that is only now being built.
type Submitted struct {
	Entry    *cache.Entry
	Compiles bool
}
