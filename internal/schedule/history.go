package schedule

import (
	"fmt"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule/padding"
)

// History is all that earlier work can change about later schedules. It changes speed, and how a sum rounds. Each of its
// tables forgets what has not been used for a long time.
type History struct {
	Padding *padding.History
	starts  memo.Fading[Starts]
	// uploads holds the dtypes and ranks of the uploads that a program has wanted padded.
	uploads memo.Fading[struct{}]
	// These change no schedule.
	tables tables
	maker  program.Maker
}

// NewHistory returns an empty History. One that verifies builds anew whatever it finds, and compares the two.
func NewHistory(verifies bool) *History {
	return &History{
		Padding: padding.NewHistory(verifies), starts: memo.NewFading[Starts](1 << 12), uploads: memo.NewFading[struct{}](1 << 8),
		maker: program.Maker{Verifies: verifies},
	}
}

// Reset makes later work run as it would in a new process.
func (h *History) Reset() { *h = *NewHistory(h.maker.Verifies) }

func (h *History) String() string {
	unpinned := 0
	for s := range h.starts.Values() {
		unpinned += min(s.changes, 1)
	}
	return fmt.Sprintf("%vprograms whose slices have moved: %d\nkinds of upload that are padded: %d\n", h.Padding, unpinned, h.uploads.Len())
}

// NotePaddedUpload says that an upload has had to be sent again with padding.
func (h *History) NotePaddedUpload(t hlo.Type, step int) { h.uploads.At(kindOf(t), step) }

// PadsUploadsLike reports whether that has lately happened to one of the same dtype and rank.
func (h *History) PadsUploadsLike(t hlo.Type, step int) bool { return h.uploads.Has(kindOf(t), step) }

func kindOf(t hlo.Type) []byte { return []byte{byte(t.DType), byte(len(t.Dims))} }
