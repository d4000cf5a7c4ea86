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
	windows windows
	// MergesEarly is the user's word that every compile is worth its time.
	MergesEarly bool
	// These change no schedule.
	tables tables
	maker  program.Maker
}

// NewHistory returns an empty History. One that verifies builds anew whatever it finds, and compares the two.
func NewHistory(verifies bool) *History {
	return &History{
		Padding: padding.NewHistory(verifies), starts: memo.NewFading[Starts](1 << 12), uploads: memo.NewFading[struct{}](1 << 8),
		windows: windows{byHash: memo.NewFading[returns](1 << 12), misses: memo.NewFading[int](1 << 14)}, maker: program.Maker{Verifies: verifies},
	}
}

// Reset makes later work run as it would in a new process.
func (h *History) Reset() {
	marks, mergesEarly := h.windows.marks, h.MergesEarly
	*h = *NewHistory(h.maker.Verifies)
	h.windows.marks, h.MergesEarly = marks, mergesEarly
}

func (h *History) String() string {
	unpinned, merged := 0, 0
	for s := range h.starts.Values() {
		unpinned += min(s.changes, 1)
	}
	for r := range h.windows.byHash.Values() {
		if r.isEarned {
			merged++
		}
	}
	return fmt.Sprintf("%vprograms whose slices have moved: %d\nkinds of upload that are padded: %d\nruns of launches that are merged: %d\n",
		h.Padding, unpinned, h.uploads.Len(), merged)
}

// NotePaddedUpload says that an upload has had to be sent again with padding.
func (h *History) NotePaddedUpload(t hlo.Type, step int) { h.uploads.At(kindOf(t), step) }

// PadsUploadsLike reports whether that has lately happened to one of the same dtype and rank.
func (h *History) PadsUploadsLike(t hlo.Type, step int) bool { return h.uploads.Has(kindOf(t), step) }

func kindOf(t hlo.Type) []byte { return []byte{byte(t.DType), byte(len(t.Dims))} }
