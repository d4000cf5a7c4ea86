package dispatch

import (
	"sync/atomic"
	"unsafe"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// Another library may read or write a tensor's memory at any time, through DLPack, while ops run later than their
// calls and give a tensor new memory when they change it. So a call that uses a shared storage waits until it has run,
// and what it wrote is copied back to the shared buffer. Between calls that buffer is the storage's only content.

// share is a buffer whose memory another library has been given.
type share struct {
	storage *tensor.Storage
	device  *device.Device
	value   *graph.Value
	// held keeps the buffer alive, and keeps it from being donated.
	held   *device.Read
	memory []byte
	// arrays counts the exports that are alive.
	arrays, id int
}

type shareTable struct {
	open map[int]*share
	last int
	// attached holds the shares whose storages have been neither resized nor freed. Reading hasAttached needs no lock.
	attached    map[*tensor.Storage]*share
	hasAttached atomic.Bool
}

// share replies with an id and the address of a storage's bytes, or with nothing if they are not in the host's memory.
func (e *Engine) share(request *Request, d *device.Device, reply *Reply) error {
	view, ok, err := e.transferred(request)
	if !ok || request.Trace != 0 || e.runtime.Platform != "cpu" {
		return err
	}
	if err := e.settle(request, d); err != nil {
		return err
	}
	if err := e.settleShares(request, d); err != nil {
		return err
	}
	export := func(s *share) {
		s.arrays++
		reply.add(s.id, int(uintptr(unsafe.Pointer(&s.memory[0]))))
	}
	var s *share
	e.locked(func() {
		if s = e.shares.attached[view.Storage]; s != nil {
			export(s)
		}
	})
	if s != nil {
		return nil
	}
	if s, err = e.newShare(request, d, &view); s == nil {
		return err
	}
	e.locked(func() { export(e.shares.add(s)) })
	return nil
}

// newShare gives a storage a buffer with no padding that nothing else uses. It returns nil for what a dry run has skipped.
func (e *Engine) newShare(request *Request, d *device.Device, view *tensor.View) (*share, error) {
	s := &share{storage: view.Storage, device: d}
	var passing *read
	var content *graph.Value
	e.locked(func() {
		d.Enter(request.Caller)
		if value := s.storage.Value(); value == nil || value.Type.Bytes() != s.storage.Bytes() {
			s.storage.Conform(wholeType(view))
		}
		// Ops that have been called must not see what the other library writes.
		d.FlushAll()
		content = s.storage.Value()
		if content.Users() == 1 && content.Cell().Type.Equal(content.Type) {
			s.hold(content)
		}
		passing = e.beginRead(request, d, content, nil)
	})
	err := e.finishRead(request, d, passing, func() error {
		if s.held != nil || passing.IsPlaceholder() {
			return nil
		}
		data, err := passing.Bytes()
		if err != nil {
			return err
		}
		buffer, err := d.Upload(content.Type, data)
		if err != nil {
			return err
		}
		e.locked(func() {
			s.hold(d.Adopt(content.Type))
			s.value.Cell().Buffer = buffer
			if s.storage.Value() == content {
				s.storage.Store(s.value)
			}
		})
		return nil
	})
	if s.held == nil {
		return nil, err
	}
	if err == nil {
		s.memory, err = s.held.Memory()
	}
	if s.memory == nil {
		e.locked(s.release)
		return nil, err
	}
	return s, nil
}

// wholeType returns a type for all the bytes of a view's storage.
func wholeType(view *tensor.View) hlo.Type {
	bytes, size := view.Storage.Bytes(), view.DType.Size()
	if bytes%size != 0 {
		return hlo.Type{DType: hlo.Uint8, Dims: []int{bytes}}
	}
	return hlo.Type{DType: view.DType, Dims: []int{bytes / size}}
}

func (s *share) hold(value *graph.Value) {
	s.value, s.held = value, s.device.Share(value)
	value.IsShared = true
}

func (s *share) release() {
	s.value.IsShared = false
	s.held.End()
}

// isInUse reports whether work that reads or writes the storage has yet to be seen to its end. At rest the value's users
// are the storage and the share, and its cell's holders are the value and the share.
func (s *share) isInUse() bool {
	return s.storage.Value() != s.value || s.value.Users() > 2 || s.value.Cell().Holders() > 2
}

// add returns the share of s's storage, which is s unless another thread was quicker.
func (t *shareTable) add(s *share) *share {
	if earlier := t.attached[s.storage]; earlier != nil {
		s.release()
		return earlier
	}
	t.last++
	s.id, t.open[t.last], t.attached[s.storage] = t.last, s, s
	t.hasAttached.Store(true)
	return s
}

func (t *shareTable) detach(s *share) {
	if t.attached[s.storage] == s {
		delete(t.attached, s.storage)
		t.hasAttached.Store(len(t.attached) > 0)
	}
}

// end says that an export is gone.
func (t *shareTable) end(id int) {
	s := t.open[id]
	if s.arrays--; s.arrays == 0 {
		t.detach(s)
		delete(t.open, id)
		s.release()
	}
}

// inUse returns the shares of a device that have work under way.
func (t *shareTable) inUse(d *device.Device) (shares []*share) {
	for _, s := range t.attached {
		if s.storage.Bytes() != len(s.memory) || s.storage.Value() == nil && !s.storage.IsLent() {
			t.detach(s)
		} else if s.device == d && s.isInUse() {
			shares = append(shares, s)
		}
	}
	return shares
}

// settleSharesAfter settles the shares if a request may have used a storage, or waited for a collective.
func (e *Engine) settleSharesAfter(request *Request, d *device.Device) error {
	switch request.Verb {
	case Call, Upload, Download, Synchronize:
		return e.settleShares(request, d)
	case Graph:
		var g *replayable
		e.locked(func() { g = e.graphs.finished[request.Words[1]] })
		if g != nil && request.Words[0] == abi.ReplayGraph {
			return e.settleShares(request, g.device)
		}
	}
	return nil
}

// settleShares waits for the work on a device's shared storages, and copies what it wrote to their shared buffers.
// It must be called without the lock.
func (e *Engine) settleShares(request *Request, d *device.Device) (err error) {
	// Another rank may need this one's next call to end a collective, so its results wait for a later call.
	if !e.shares.hasAttached.Load() || request.Trace != 0 || e.captureOn(d) != nil || !d.AfterCollectives().IsPassed() {
		return nil
	}
	var shares []*share
	e.locked(func() {
		if shares = e.shares.inUse(d); shares != nil {
			d.FlushAll()
		}
	})
	for _, s := range shares {
		if failure := e.writeBack(request, s); err == nil {
			err = failure
		}
	}
	return err
}

// writeBack returns a storage to its shared buffer. If the write has failed, the buffer keeps its content.
func (e *Engine) writeBack(request *Request, s *share) error {
	var written *graph.Value
	var passing *read
	e.locked(func() {
		if written = s.storage.Value(); written != nil && written != s.value {
			s.device.Enter(request.Caller)
			passing = e.beginRead(request, s.device, written, nil)
		}
	})
	if passing == nil {
		return s.device.Idle().Wait(request.Interrupted)
	}
	// Other threads may have changed the storage, or dropped the last array, during the wait.
	restore := func(data []byte) {
		e.locked(func() {
			if s.storage.Value() == written && e.shares.attached[s.storage] == s {
				copy(s.memory, data)
				s.storage.Store(s.value)
			}
		})
	}
	err := e.finishRead(request, s.device, passing, func() error {
		data, err := passing.Bytes()
		if err == nil {
			restore(data)
		}
		return err
	})
	if err != nil {
		restore(nil)
	}
	return err
}
