package session

import (
	"sync/atomic"
	"unsafe"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// Another library may read or write a tensor's memory at any time, through DLPack, while ops run later than their
// calls and give a tensor new memory when they change it. So a call that uses a shared storage waits until it has run,
// and what it wrote is copied back to the shared buffer. Between calls that buffer is the storage's only content.

// share is a buffer whose memory another library has been given.
type share struct {
	storage *tensor.Storage
	stream  *stream.Stream
	value   *tape.Value
	// held keeps the buffer alive, and keeps it from being donated.
	held   *stream.Read
	memory []byte
	// arrays counts the exports that are alive.
	arrays, id int
}

// shares holds them by their ids.
type shares struct {
	*transfers
	open map[int]*share
	last int
	// attached holds the shares whose storages have been neither resized nor freed. Reading hasAttached needs no lock.
	attached    map[*tensor.Storage]*share
	hasAttached atomic.Bool
}

// share replies with an id and the address of a storage's bytes, or with nothing if they are not in the host's memory.
func (t *shares) share(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	view, from, err := t.viewIn(request, d)
	if from == nil || request.Trace != 0 || !t.backend.Compiler.Target.IsOnHost {
		return err
	}
	if err := d.Settle(&request.Caller); err != nil {
		return err
	}
	if err := t.settle(request, d); err != nil {
		return err
	}
	export := func(s *share) {
		s.arrays++
		reply.Add(s.id, int(uintptr(unsafe.Pointer(&s.memory[0]))))
	}
	var s *share
	t.backend.Locked(func() {
		if s = t.attached[view.Storage]; s != nil {
			export(s)
		}
	})
	if s != nil {
		return nil
	}
	if s, err = t.newShare(request, d, &view); s == nil {
		return err
	}
	t.backend.Locked(func() { export(t.add(s)) })
	return nil
}

// newShare gives a storage a buffer with no padding that nothing else uses. It returns nil for what a dry run has skipped.
func (t *shares) newShare(request *wire.Request, d *stream.Stream, view *tensor.View) (*share, error) {
	s := &share{storage: view.Storage, stream: d}
	var passing *read
	var content *tape.Value
	t.backend.Locked(func() {
		d.Enter(request.Caller.Caller)
		if value := s.storage.Value(); value == nil || value.Type.Bytes() != s.storage.Bytes() {
			s.storage.Conform(wholeType(view))
		}
		// Ops that have been called must not see what the other library writes.
		d.FlushAll()
		content = s.storage.Value()
		if content.Users() == 1 && content.IsResident() && content.Cell.Type.Equal(content.Type) {
			s.hold(content)
		}
		passing = t.beginRead(request, d, content, "")
	})
	err := t.finishRead(request, passing, func() error {
		if s.held != nil || passing.IsMadeUp() {
			return nil
		}
		data, err := passing.Bytes()
		if err != nil {
			return err
		}
		cell := &tape.Cell{Type: content.Type}
		if err := d.Queue.Upload(cell, data); err != nil {
			return err
		}
		t.backend.Locked(func() {
			s.hold(d.Adopt(cell, tape.Stamp{}))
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
		t.backend.Locked(s.release)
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

func (s *share) hold(value *tape.Value) {
	s.value, s.held = value, s.stream.Share(value)
	value.IsShared, value.IsVolatile = true, true
}

func (s *share) release() {
	s.value.IsShared = false
	s.held.End()
}

// isInUse reports whether work that reads or writes the storage has yet to be seen to its end. At rest the value's users
// are the storage and the share, and its cell's holders are the value and the share.
func (s *share) isInUse() bool {
	return s.storage.Value() != s.value || s.value.Users() > 2 || s.value.Cell.Holders() > 2
}

// add returns the share of s's storage, which is s unless another thread was quicker.
func (t *shares) add(s *share) *share {
	if earlier := t.attached[s.storage]; earlier != nil {
		s.release()
		return earlier
	}
	t.last++
	s.id, t.open[t.last], t.attached[s.storage] = t.last, s, s
	t.hasAttached.Store(true)
	return s
}

func (t *shares) detach(s *share) {
	if t.attached[s.storage] == s {
		delete(t.attached, s.storage)
		t.hasAttached.Store(len(t.attached) > 0)
	}
}

// end says that an export is gone.
func (t *shares) end(id int) {
	s := t.open[id]
	if s.arrays--; s.arrays == 0 {
		t.detach(s)
		delete(t.open, id)
		s.release()
	}
}

// inUse returns the shares of a device that have work under way.
func (t *shares) inUse(d *stream.Stream) (found []*share) {
	for _, s := range t.attached {
		if s.storage.Bytes() != len(s.memory) || s.storage.Value() == nil && !s.storage.IsShadowed() {
			t.detach(s)
		} else if s.stream == d && s.isInUse() {
			found = append(found, s)
		}
	}
	return found
}

// settle waits for the work on a device's shared storages, and copies what it wrote to their shared buffers.
// It must be called without the lock.
func (t *shares) settle(request *wire.Request, d *stream.Stream) (err error) {
	// Another rank may need this one's next call to end a collective, so its results wait for a later call.
	if d == nil || !t.hasAttached.Load() || request.Trace != 0 || t.captureOn(d) != nil || !d.Queue.AfterCollectives().IsPassed() {
		return nil
	}
	var inUse []*share
	t.backend.Locked(func() {
		if inUse = t.inUse(d); inUse != nil {
			d.FlushAll()
		}
	})
	for _, s := range inUse {
		if failure := t.writeBack(request, s); err == nil {
			err = failure
		}
	}
	return err
}

// writeBack returns a storage to its shared buffer. If the write has failed, the buffer keeps its content.
func (t *shares) writeBack(request *wire.Request, s *share) error {
	var written *tape.Value
	var passing *read
	t.backend.Locked(func() {
		if written = s.storage.Value(); written != nil && written != s.value {
			s.stream.Enter(request.Caller.Caller)
			passing = t.beginRead(request, s.stream, written, "")
		}
	})
	if passing == nil {
		return s.stream.Queue.Idle().Wait(request.Interrupted)
	}
	// Other threads may have changed the storage, or dropped the last array, during the wait.
	restore := func(data []byte) {
		t.backend.Locked(func() {
			if s.storage.Value() == written && t.attached[s.storage] == s {
				copy(s.memory, data)
				s.storage.Store(s.value)
			}
		})
	}
	err := t.finishRead(request, passing, func() error {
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
