package wire

import (
	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/tensor"
)

// Storages gives storages small handles, from one up, which the shim turns into addresses. The first are for the shim to give.
type Storages struct {
	// All has nil for each handle that is free.
	All  []*tensor.Storage
	free []int
	// OnDoubt is called when a request names a storage whose last write may be undone.
	OnDoubt func(*tensor.Storage)
}

// maxStorages is what fits in the shim's addresses.
const maxStorages = 8_000_000

// NoStorage is behind handle zero: a storage that PyTorch made without our allocator, with no bytes.
var NoStorage = tensor.NewStorage(nil, 0)

func (t *Storages) Add(s *tensor.Storage) (handle int) {
	if last := len(t.free) - 1; last >= 0 {
		handle, t.free = t.free[last], t.free[:last]
		t.All[handle-1] = s
		return handle
	}
	if t.reserveOwn(); len(t.All) == maxStorages {
		panic(fault.New(fault.OutOfMemory, "tpu cannot hold more than %d tensors at once", maxStorages))
	}
	t.All = append(t.All, s)
	return len(t.All)
}

// Put is Add for a handle that the shim has given.
func (t *Storages) Put(handle int, s *tensor.Storage) {
	t.reserveOwn()
	t.All[handle-1] = s
}

func (t *Storages) reserveOwn() {
	if t.All == nil {
		t.All = make([]*tensor.Storage, abi.LastOwnHandle)
	}
}

func (t *Storages) Get(handle int) *tensor.Storage {
	if handle == 0 {
		return NoStorage
	}
	return t.All[handle-1]
}

// Remove frees a storage, when PyTorch does.
func (t *Storages) Remove(handle int) {
	t.Get(handle).Free()
	if t.All[handle-1] = nil; handle > abi.LastOwnHandle {
		t.free = append(t.free, handle)
	}
}

// Place gives a view the storage and the offset of a place.
func (t *Storages) Place(v *tensor.View, record []int) {
	v.Storage, v.Offset = t.Get(record[abi.PlaceStorage]), record[abi.PlaceOffset]
	if value := v.Storage.Value(); value != nil {
		if word := record[abi.PlaceOfParameter]; word != 0 {
			value.IsParameter, value.Edges = true, int32(word-1)
		}
		if v.Storage.Tape.MayBeUndone(value) {
			t.OnDoubt(v.Storage)
		}
	}
}
