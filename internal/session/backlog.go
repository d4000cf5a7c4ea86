package session

import (
	"math"
	"time"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// The shim answers predicted calls, allocations and frees by itself, and notes them in the backlog. They are recorded in that
// order, by a goroutine while Python goes on, or else by whoever takes the recording lock first. So the tape is what it would
// have been had each call entered Go, and nothing depends on when they were recorded.
//
// Such a call can neither wait nor raise. So the shim needs a permit, which says that no call of one thread has cause to.
// To take the lock revokes it, since anything may then change.

// What Python has freed before it went idle is released after this long.
const watchDelay = 10 * time.Millisecond

// backlog is the Go side of that. shared is nil until the shim has attached.
type backlog struct {
	core
	settings *settings
	shares   *shares
	shared   wire.Backlog
	// granted is the last permit, and stream that of its device. isGranted says that it has not been revoked.
	granted   wire.Permit
	stream    *stream.Stream
	isGranted bool
	isStopped bool

	// entries have been taken from the shared memory. isHanded says that they are those of a hand-over.
	entries  []int
	isHanded bool
	// These are as they were once the last hand-over had been recorded.
	mustLook   bool
	spareBytes int

	handed chan struct{}
	watch  *time.Timer
}

func newBacklog(c core, settings *settings, shares *shares) *backlog {
	return &backlog{core: c, settings: settings, shares: shares, handed: make(chan struct{}, 1)}
}

// UseBacklog must be given the shared memory, all zeros, before the first request.
func (b *backlog) UseBacklog(words []int) {
	b.shared, b.backend.CatchUp = words, func() { b.catchUp(b.revoke) }
	b.noteLimit()
	b.watch = time.AfterFunc(watchDelay, func() { b.quietly(func() { b.catchUp(func() { b.shared.SetWatched(false) }) }) })
	go func() {
		for range b.handed {
			b.quietly(b.recordHanded)
		}
	}()
}

// To find the line of a call takes Python some microseconds, so that is done only for tensors that take this share of the
// memory. Any op on one of those takes a chip far longer.
const largeShare = 512

// noteLimit tells the shim which tensors are large.
func (b *backlog) noteLimit() {
	least := math.MaxInt
	for _, d := range b.backend.Streams {
		least = min(least, d.Queue.Limit())
	}
	b.shared.Lock()
	defer b.shared.Unlock()
	b.shared.SetLargeBytes(max(least/largeShare, 1))
}

// Watch is torchtpu_watch.
func (b *backlog) Watch(isFull bool) {
	if isFull {
		b.backend.Locked(func() {})
		return
	}
	b.shared.Lock()
	b.shared.SetWatched(true)
	b.shared.Unlock()
	b.watch.Reset(watchDelay)
}

// quietly takes the recording lock only to record, which leaves the permit good.
func (b *backlog) quietly(record func()) {
	b.backend.Mutex.Lock()
	defer b.backend.Mutex.Unlock()
	if !b.isStopped {
		record()
	}
}

// catchUp records all that there is. It calls a function while it holds the lock of the shared memory.
func (b *backlog) catchUp(change func()) {
	b.recordHanded()
	b.take(change)
	b.record()
}

func (b *backlog) take(change func()) {
	b.shared.Lock()
	defer b.shared.Unlock()
	b.entries = b.shared.Take(b.entries)
	change()
}

func (b *backlog) revoke() {
	b.isGranted = false
	b.shared.Revoke()
}

// permit comes at the end of a request that was recorded on a device's own tape, or else does nothing.
func (b *backlog) permit(request *wire.Request, d *stream.Stream) {
	if b.shared == nil || request.Trace != 0 || b.capture.Load() != nil || b.shares.hasAttached.Load() ||
		b.settings.EagerModeOf(request.Thread) != DeferAndFuse || !d.IsLike(request.Caller.Caller) || d.MustLook() {
		return
	}
	b.stream, b.isGranted, b.mustLook, b.spareBytes = d, true, false, d.Device.Spare(d.Memory.InStorages)
	b.granted = wire.Permit{
		Caller: request.Caller.Caller, Device: request.Device, Precision: b.ops.PrecisionCode(request.Thread), Epoch: b.ops.Epoch(), SpareBytes: b.spareBytes,
	}
	b.shared.Lock()
	defer b.shared.Unlock()
	b.shared.Grant(&b.granted)
}

// handOver has the goroutine record the backlog, and renews the permit. It goes by the state after the hand-over before this
// one, which is the same however far the goroutine has got.
func (b *backlog) handOver(request *wire.Request, d *stream.Stream) error {
	if err := d.Queue.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	b.quietly(func() {
		b.recordHanded()
		b.isHanded = true
		b.take(func() {
			if !b.isGranted || b.mustLook {
				b.revoke()
				return
			}
			b.granted.SpareBytes = b.spareBytes - (b.granted.SpareBytes - b.shared.SpareBytes())
			b.shared.Grant(&b.granted)
		})
	})
	select {
	case b.handed <- struct{}{}:
	default:
	}
	return nil
}

func (b *backlog) recordHanded() {
	if b.isHanded {
		b.record()
		b.isHanded, b.mustLook, b.spareBytes = false, b.stream.MustLook(), b.stream.Device.Spare(b.stream.Memory.InStorages)
	}
}

// record runs in any caller's request, so a fault of ours is left for the thread whose entry it was.
func (b *backlog) record() {
	d, entries := b.stream, b.entries
	for len(entries) > 0 {
		if err := fault.Catch(func() { b.recordFrom(&entries) }); err != nil {
			d.Span.FailLate(err)
		}
	}
	b.entries = b.entries[:0]
}

// recordFrom takes each entry off the list before it does what may panic.
func (b *backlog) recordFrom(entries *[]int) {
	for d := b.stream; len(*entries) > 0; {
		switch entry := *entries; entry[0] {
		case abi.Freed:
			*entries = entry[2:]
			b.ops.Storages.Remove(entry[1])
		case abi.MadeAt:
			*entries = entry[3:]
			b.ops.Storages.Get(entry[1]).Site = entry[2]
		case abi.Allocated:
			*entries = entry[3:]
			b.ops.Storages.Put(entry[2], tensor.NewStorage(d.On(), entry[1]))
		default:
			var err error
			b.backend.Counters.Ops++
			b.backend.Counters.PredictedOps++
			if *entries, err = b.ops.Follow(entry, d); err != nil {
				d.Span.FailLate(err)
			}
		}
	}
}
