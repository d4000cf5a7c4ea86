package dispatch

import (
	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/tensor"
)

// storageTable gives storages small handles, from one up, which the shim turns into addresses.
type storageTable struct {
	slots []*tensor.Storage
	free  []int
	// onDoubt is called when a request names a storage whose last write may be undone.
	onDoubt func(*graph.Recorder, *graph.Value)
}

// maxStorages is what fits in the shim's addresses.
const maxStorages = 8_000_000

// noStorage is behind handle zero: a storage that PyTorch made without our allocator, with no bytes.
var noStorage = tensor.NewStorage(nil, 0)

func (t *storageTable) add(s *tensor.Storage) (handle int) {
	if last := len(t.free) - 1; last >= 0 {
		handle, t.free = t.free[last], t.free[:last]
		t.slots[handle-1] = s
		return handle
	}
	if len(t.slots) == maxStorages {
		panic(fault.New(fault.OutOfMemory, "tpu cannot hold more than %d tensors at once", maxStorages))
	}
	t.slots = append(t.slots, s)
	return len(t.slots)
}

func (t *storageTable) get(handle int) *tensor.Storage {
	if handle == 0 {
		return noStorage
	}
	return t.slots[handle-1]
}

// place gives a view the storage and the offset in a view record.
func (t *storageTable) place(v *tensor.View, record []int) {
	v.Storage, v.Offset = t.get(record[abi.ViewStorage]), record[abi.ViewOffset]
	if value := v.Storage.Value(); value != nil {
		value.IsWeight = value.IsWeight || record[abi.ViewOfParameter] != 0
		if v.Storage.Recorder.MayBeUndone(value) {
			t.onDoubt(v.Storage.Recorder, value)
		}
	}
}

// reserve panics unless new storages fit on the device. Those of a trace are only stand-ins.
func reserve(request *Request, d *device.Device, bytes int) {
	if request.Trace == 0 {
		d.Reserve(bytes)
	}
}

// Release frees storages, when PyTorch does.
func (e *Engine) Release(handles ...int) (err error) {
	defer fault.Recover(&err)
	e.lock.Lock()
	defer e.lock.Unlock()
	for _, handle := range handles {
		e.storages.remove(handle)
	}
	return nil
}

func (t *storageTable) remove(handle int) {
	t.get(handle).Free()
	t.slots[handle-1], t.free = nil, append(t.free, handle)
}

// memoryStats replies with a memory record. Pending work is launched first, so that its results count,
// and new programs are waited for, so that their temporaries do.
func (e *Engine) memoryStats(request *Request, d *device.Device, reply *Reply) error {
	e.locked(d.FlushAll)
	if err := d.AfterDoubts().Wait(request.Interrupted); err != nil {
		return err
	}
	plugin, err := d.Hardware.MemoryStats()
	if err != nil {
		return err
	}
	e.locked(func() {
		if resetsPeak := request.Words[0] != 0; resetsPeak {
			d.ResetPeak()
		}
		memory := [abi.MemoryWords]int{
			abi.MemoryAllocated: d.Memory.Held, abi.MemoryPeakAllocated: d.Peak(), abi.MemoryLimit: d.Limit,
			abi.MemoryReserved: max(plugin.Reserved, d.Memory.Held), abi.MemoryPeakReserved: max(plugin.PeakReserved, d.Peak()),
		}
		reply.add(memory[:]...)
	})
	return nil
}
