// Package pjrt binds the PJRT C API: plugins, clients, buffers, executables and topologies.
//
// Nothing here is released by Go's collector. Each object has a Destroy method.
package pjrt

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <binding.h>

static const PJRT_Api* load_api(const char* path, const char** failure) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "GetPjrtApi") : NULL;
  if (entry) return ((const PJRT_Api* (*)(void))entry)();
  *failure = dlerror();
  return NULL;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Plugin is a loaded and initialised PJRT plugin. It stays loaded for the life of the process.
type Plugin struct {
	api  *C.PJRT_Api
	path string
	// Uploads and Downloads count every copy to a device and from one.
	Uploads, Downloads atomic.Int64
}

// Error is a status returned by a plugin.
type Error struct {
	Message     string
	OutOfMemory bool
	// IsUnimplemented says that the plugin does not offer what was asked for.
	IsUnimplemented bool
}

func (e *Error) Error() string { return e.Message }

// ifOffered drops the error of a plugin that does not offer some figure.
func ifOffered(err error) error {
	if status := (*Error)(nil); errors.As(err, &status) && status.IsUnimplemented {
		return nil
	}
	return err
}

var (
	pluginsLock sync.Mutex
	plugins     = map[*C.PJRT_Api]*Plugin{}
)

// Load opens the plugin at path. Loading one library twice gives the same Plugin.
func Load(path string) (*Plugin, error) {
	pluginsLock.Lock()
	defer pluginsLock.Unlock()
	// dlerror's text belongs to the thread that failed.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	var failure *C.char
	api := C.load_api(name, &failure)
	if api == nil {
		return nil, &Error{Message: C.GoString(failure)}
	}
	if known := plugins[api]; known != nil {
		return known, nil
	}
	if major := api.pjrt_api_version.major_version; major != C.PJRT_API_MAJOR {
		return nil, fmt.Errorf("it speaks PJRT version %d, not %d", major, C.PJRT_API_MAJOR)
	}
	p := &Plugin{api: api, path: path}
	args := C.PJRT_Plugin_Initialize_Args{struct_size: C.PJRT_Plugin_Initialize_Args_STRUCT_SIZE}
	if err := call(p, api.PJRT_Plugin_Initialize, &args); err != nil {
		return nil, err
	}
	plugins[api] = p
	return p, nil
}

// Preload opens a library that a plugin will ask for by name.
func Preload(path string) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	if C.dlopen(name, C.RTLD_NOW|C.RTLD_LOCAL) == nil {
		return errors.New(C.GoString(C.dlerror()))
	}
	return nil
}

// Getenv returns a variable as a plugin sees it. Go's own copy of the environment lacks what Python has set.
func Getenv(name string) string {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(C.getenv(text))
}

// call invokes one entry of the API table. Go memory that args points to must be pinned.
func call[Function, Args any](p *Plugin, function *Function, args *Args) error {
	return p.errorOf(C.invoke(unsafe.Pointer(function), unsafe.Pointer(args)))
}

// errorOf takes a status over from the plugin.
func (p *Plugin) errorOf(status *C.PJRT_Error) error {
	if status == nil {
		return nil
	}
	message := C.PJRT_Error_Message_Args{struct_size: C.PJRT_Error_Message_Args_STRUCT_SIZE, error: status}
	C.invoke_void(unsafe.Pointer(p.api.PJRT_Error_Message), unsafe.Pointer(&message))
	code := C.PJRT_Error_GetCode_Args{struct_size: C.PJRT_Error_GetCode_Args_STRUCT_SIZE, error: status}
	C.invoke(unsafe.Pointer(p.api.PJRT_Error_GetCode), unsafe.Pointer(&code))
	err := &Error{
		Message:         goString(message.message, message.message_size),
		OutOfMemory:     code.code == C.PJRT_Error_Code_RESOURCE_EXHAUSTED,
		IsUnimplemented: code.code == C.PJRT_Error_Code_UNIMPLEMENTED,
	}
	destroy := C.PJRT_Error_Destroy_Args{struct_size: C.PJRT_Error_Destroy_Args_STRUCT_SIZE, error: status}
	C.invoke_void(unsafe.Pointer(p.api.PJRT_Error_Destroy), unsafe.Pointer(&destroy))
	return err
}

func goString(text *C.char, size C.size_t) string { return C.GoStringN(text, C.int(size)) }

// pinned returns the address of a slice's first element, fixed until pins is released.
func pinned[T any](pins *runtime.Pinner, items []T) unsafe.Pointer {
	if len(items) == 0 {
		return nil
	}
	pins.Pin(&items[0])
	return unsafe.Pointer(&items[0])
}

func pinnedText(pins *runtime.Pinner, text string) (*C.char, C.size_t) {
	return (*C.char)(pinned(pins, []byte(text))), C.size_t(len(text))
}

// Event is the completion of asynchronous work.
type Event struct {
	plugin *Plugin
	handle *C.PJRT_Event
}

// Await blocks until the work ends, releases the event, and returns the work's error.
func (e Event) Await() error {
	p := e.plugin
	await := C.PJRT_Event_Await_Args{struct_size: C.PJRT_Event_Await_Args_STRUCT_SIZE, event: e.handle}
	err := call(p, p.api.PJRT_Event_Await, &await)
	destroy := C.PJRT_Event_Destroy_Args{struct_size: C.PJRT_Event_Destroy_Args_STRUCT_SIZE, event: e.handle}
	_ = call(p, p.api.PJRT_Event_Destroy, &destroy)
	return err
}
