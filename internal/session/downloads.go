package session

import (
	"slices"
	"sync/atomic"

	"torchtpu-go/internal/device"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// downloads holds those that have returned before they were done. Each has a ticket, from one up. The shim keeps
// their memory alive until it is told that they are over.
type downloads struct {
	open []openDownload
	// over counts those that come before the open ones.
	over int
	// mustBlock is set while another library may change a tensor at any time.
	mustBlock *atomic.Bool
}

type openDownload struct {
	stream *stream.Stream
	done   device.Signal
}

var downloadKind = tape.NewOpKind("download", false, false)

// beginDownload returns a ticket, or zero if the copy has to be made before its call returns.
func (t *transfers) beginDownload(request *wire.Request, d *stream.Stream, view *tensor.View) (ticket int) {
	if !isNonBlocking(request) {
		return 0
	}
	t.backend.Lock()
	defer t.backend.Unlock()
	d.Enter(request.Caller.Caller)
	if d.Device != d.Queue || d.Transaction != 0 || t.downloads.mustBlock.Load() ||
		t.settings.EagerModeOf(request.Thread) != DeferAndFuse {
		return 0
	}
	d.BeginOp()
	download := &outcome.Download{Type: view.Type(), Data: request.Data(view.Type().Bytes()), Done: make(chan struct{})}
	d.Download(t.ops.Accessor.Read(view), download)
	d.EndOp(downloadKind)
	t.downloads.open = append(t.downloads.open, openDownload{d, download.Done})
	return t.downloads.over + len(t.downloads.open)
}

// awaitDownload waits for that of a ticket, unless it is zero. It replies with the ticket up to which all are over.
func (t *transfers) awaitDownload(request *wire.Request, reply *wire.Reply) error {
	all := &t.downloads
	var awaited openDownload
	t.backend.Locked(func() {
		if i := request.Words[0] - all.over - 1; i >= 0 && !all.open[i].done.IsPassed() {
			awaited = all.open[i]
			awaited.stream.FlushAll()
		}
	})
	if err := awaited.done.Wait(request.Interrupted); err != nil {
		return err
	}
	t.backend.Locked(func() {
		count := slices.IndexFunc(all.open, func(d openDownload) bool { return !d.done.IsPassed() })
		if count < 0 {
			count = len(all.open)
		}
		all.open, all.over = slices.Delete(all.open, 0, count), all.over+count
		reply.Add(all.over)
	})
	return nil
}
