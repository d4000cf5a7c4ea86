package pjrt

/*
#include <binding.h>

PJRT_Error* torchtpu_store_get(PJRT_KeyValueGetCallback_Args* args);
PJRT_Error* torchtpu_store_try_get(PJRT_KeyValueTryGetCallback_Args* args);
PJRT_Error* torchtpu_store_put(PJRT_KeyValuePutCallback_Args* args);
*/
import "C"

import (
	"fmt"
	"time"
	"unsafe"
)

// Store is a table that all the processes of a job share.
type Store interface {
	Put(key string, value []byte) error
	// TryGet returns nil if nobody has put the key.
	TryGet(key string) ([]byte, error)
}

// Await polls for a key, since a blocking wait would hold up the store's other users.
func Await(store Store, key string, timeout time.Duration) ([]byte, error) {
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		if value, err := store.TryGet(key); value != nil || err != nil {
			return value, err
		}
		if time.Since(start) > timeout {
			return nil, fmt.Errorf("no rank set %q within %v", key, timeout)
		}
	}
}

// sharedStore serves the plugin's callbacks. A process joins one job.
var sharedStore Store

func useStore(args *C.PJRT_Client_Create_Args, store Store) {
	sharedStore = store
	args.kv_get_callback = C.PJRT_KeyValueGetCallback(C.torchtpu_store_get)
	args.kv_try_get_callback = C.PJRT_KeyValueTryGetCallback(C.torchtpu_store_try_get)
	args.kv_put_callback = C.PJRT_KeyValuePutCallback(C.torchtpu_store_put)
}

func callbackError(maker *C.PJRT_CallbackError, code C.PJRT_Error_Code, err error) *C.PJRT_Error {
	if err == nil {
		return nil
	}
	message := C.CString(err.Error())
	defer C.free(unsafe.Pointer(message))
	return C.make_error(maker, code, message, C.size_t(len(err.Error())))
}

func handOver(value []byte) (*C.char, C.size_t, *[0]byte) {
	return (*C.char)(C.CBytes(value)), C.size_t(len(value)), (*[0]byte)(C.free)
}

//export torchtpu_store_get
func torchtpu_store_get(args *C.PJRT_KeyValueGetCallback_Args) *C.PJRT_Error {
	value, err := Await(sharedStore, goString(args.key, args.key_size), time.Duration(args.timeout_in_ms)*time.Millisecond)
	if err == nil {
		args.value, args.value_size, args.value_deleter_callback = handOver(value)
	}
	return callbackError(args.callback_error, C.PJRT_Error_Code_DEADLINE_EXCEEDED, err)
}

//export torchtpu_store_try_get
func torchtpu_store_try_get(args *C.PJRT_KeyValueTryGetCallback_Args) *C.PJRT_Error {
	key := goString(args.key, args.key_size)
	value, err := sharedStore.TryGet(key)
	if value == nil && err == nil {
		return callbackError(args.callback_error, C.PJRT_Error_Code_NOT_FOUND, fmt.Errorf("no rank has set %q", key))
	}
	if err == nil {
		args.value, args.value_size, args.value_deleter_callback = handOver(value)
	}
	return callbackError(args.callback_error, C.PJRT_Error_Code_UNAVAILABLE, err)
}

//export torchtpu_store_put
func torchtpu_store_put(args *C.PJRT_KeyValuePutCallback_Args) *C.PJRT_Error {
	err := sharedStore.Put(goString(args.key, args.key_size), []byte(goString(args.value, args.value_size)))
	return callbackError(args.callback_error, C.PJRT_Error_Code_UNAVAILABLE, err)
}
