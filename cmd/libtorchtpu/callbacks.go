package main

/*
#include <stdlib.h>
#include <abi.h>

static inline char* call_peers(tt_peers peers, void* group, tt_transfer transfer) { return peers(group, &transfer); }
static inline char* call_store(tt_store store, const char* key, char** value, int64_t* size) { return store(key, value, size); }
*/
import "C"

import (
	"errors"
	"runtime"
	"unsafe"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/collective"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

func takeFailure(text *C.char) error {
	if text == nil {
		return nil
	}
	defer C.free(unsafe.Pointer(text))
	return errors.New(C.GoString(text))
}

// shimPeers is a group's Gloo backend.
type shimPeers struct {
	function C.tt_peers
	group    unsafe.Pointer
}

func (p shimPeers) Exchange(primitive collective.Primitive, argument int, dtype hlo.DType, input, output []byte) error {
	var pins runtime.Pinner
	defer pins.Unpin()
	from, to := unsafe.Pointer(unsafe.SliceData(input)), unsafe.Pointer(unsafe.SliceData(output))
	pins.Pin(from)
	pins.Pin(to)
	return takeFailure(C.call_peers(p.function, p.group, C.tt_transfer{
		primitive: C.int64_t(primitive), argument: C.int64_t(argument), dtype: C.int64_t(aten.CodeOf(dtype)),
		input: from, output: to, input_bytes: C.int64_t(len(input)), output_bytes: C.int64_t(len(output)),
	}))
}

// store is torch's, if the plugin is to join a job.
var store pjrt.Store

type shimStore struct{ function C.tt_store }

//export torchtpu_use_store
func torchtpu_use_store(function C.tt_store) { store = shimStore{function} }

func (s shimStore) call(key string, value *C.char, size int) ([]byte, error) {
	name, count := C.CString(key), C.int64_t(size)
	defer C.free(unsafe.Pointer(name))
	err := takeFailure(C.call_store(s.function, name, &value, &count))
	if value == nil {
		return nil, err
	}
	defer C.free(unsafe.Pointer(value))
	return C.GoBytes(unsafe.Pointer(value), C.int(count)), err
}

func (s shimStore) TryGet(key string) ([]byte, error) { return s.call(key, nil, 0) }

func (s shimStore) Put(key string, value []byte) error {
	_, err := s.call(key, C.CString(string(value)), len(value))
	return err
}
