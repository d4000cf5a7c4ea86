package pjrt

// #include <binding.h>
import "C"

import (
	"fmt"
	"runtime"
	"unsafe"

	"torchtpu-go/internal/dtype"
)

// Buffer is an array on a device.
type Buffer struct {
	plugin *Plugin
	handle *C.PJRT_Buffer
}

// bufferType returns PJRT's code for the element type that StableHLO calls by a name.
func bufferType(name string) (C.PJRT_Buffer_Type, error) {
	d := dtype.FromName(name)
	if d == dtype.Invalid {
		return 0, fmt.Errorf("PJRT has no element type %s", name)
	}
	return C.PJRT_Buffer_Type(d.PJRTCode()), nil
}

// Upload copies a row-major array to the device. The caller may reuse data once it returns.
func (d Device) Upload(data []byte, elementType string, dims []int) (Buffer, error) {
	code, err := bufferType(elementType)
	if err != nil {
		return Buffer{}, err
	}
	p := d.client.plugin
	p.Uploads.Add(1)
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.PJRT_Client_BufferFromHostBuffer_Args{
		struct_size:           C.PJRT_Client_BufferFromHostBuffer_Args_STRUCT_SIZE,
		client:                d.client.handle,
		data:                  pinned(&pins, data),
		_type:                 code,
		dims:                  (*C.int64_t)(pinned(&pins, dims)),
		num_dims:              C.size_t(len(dims)),
		host_buffer_semantics: C.PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
		device:                d.handle,
	}
	if err := call(p, p.api.PJRT_Client_BufferFromHostBuffer, &args); err != nil {
		return Buffer{}, err
	}
	buffer := Buffer{p, args.buffer}
	if err := (Event{p, args.done_with_host_buffer}).Await(); err != nil {
		buffer.Destroy()
		return Buffer{}, err
	}
	return buffer, nil
}

// Allocate returns a buffer that holds anything.
func (d Device) Allocate(elementType string, dims []int) (Buffer, error) {
	code, err := bufferType(elementType)
	if err != nil {
		return Buffer{}, err
	}
	p := d.client.plugin
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.PJRT_Client_CreateUninitializedBuffer_Args{
		struct_size:        C.PJRT_Client_CreateUninitializedBuffer_Args_STRUCT_SIZE,
		client:             d.client.handle,
		shape_dims:         (*C.int64_t)(pinned(&pins, dims)),
		shape_num_dims:     C.size_t(len(dims)),
		shape_element_type: code,
		device:             d.handle,
	}
	err = call(p, p.api.PJRT_Client_CreateUninitializedBuffer, &args)
	return Buffer{p, args.buffer}, err
}

// HostMemory waits for a buffer of the CPU plugin, and returns its own bytes, which are in row-major order.
func (b Buffer) HostMemory(bytes int) ([]byte, error) {
	p := b.plugin
	ready := C.PJRT_Buffer_ReadyEvent_Args{struct_size: C.PJRT_Buffer_ReadyEvent_Args_STRUCT_SIZE, buffer: b.handle}
	if err := call(p, p.api.PJRT_Buffer_ReadyEvent, &ready); err != nil {
		return nil, err
	}
	if err := (Event{p, ready.event}).Await(); err != nil {
		return nil, err
	}
	args := C.PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args{struct_size: C.PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args_STRUCT_SIZE, buffer: b.handle}
	if err := call(p, p.api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer, &args); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(args.device_memory_ptr), bytes), nil
}

// Download waits for a buffer of the given rank, and copies it to data in row-major order.
func (b Buffer) Download(data []byte, rank int) error {
	b.plugin.Downloads.Add(1)
	var pins runtime.Pinner
	defer pins.Unpin()
	// Without a layout the copy keeps the device's order of dimensions, which a TPU may permute.
	minorToMajor := make([]int, rank)
	for i := range minorToMajor {
		minorToMajor[i] = rank - 1 - i
	}
	layout := []C.PJRT_Buffer_MemoryLayout{{
		struct_size: C.PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
		_type:       C.PJRT_Buffer_MemoryLayout_Type_Tiled,
	}}
	tiled := (*C.PJRT_Buffer_MemoryLayout_Tiled)(unsafe.Pointer(&layout[0].anon0))
	tiled.struct_size = C.PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE
	// The union is plain bytes to Go, so the address is stored as a number.
	*(*uintptr)(unsafe.Pointer(&tiled.minor_to_major)) = uintptr(pinned(&pins, minorToMajor))
	tiled.minor_to_major_size = C.size_t(rank)

	args := C.PJRT_Buffer_ToHostBuffer_Args{
		struct_size: C.PJRT_Buffer_ToHostBuffer_Args_STRUCT_SIZE,
		src:         b.handle,
		host_layout: (*C.PJRT_Buffer_MemoryLayout)(pinned(&pins, layout)),
		dst:         pinned(&pins, data),
		dst_size:    C.size_t(len(data)),
	}
	if err := call(b.plugin, b.plugin.api.PJRT_Buffer_ToHostBuffer, &args); err != nil {
		return err
	}
	return Event{b.plugin, args.event}.Await()
}

// Destroy frees the buffer once launches that use it have ended. The zero Buffer is ignored.
func (b Buffer) Destroy() {
	if b.handle != nil {
		args := C.PJRT_Buffer_Destroy_Args{struct_size: C.PJRT_Buffer_Destroy_Args_STRUCT_SIZE, buffer: b.handle}
		_ = call(b.plugin, b.plugin.api.PJRT_Buffer_Destroy, &args)
	}
}
