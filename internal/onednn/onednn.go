// Package onednn runs matmuls and convolutions in Intel's oneDNN, as custom calls on the CPU plugin. Its handler also
// has a few kernels of our own, and passes factorisations to LAPACK.
//
// oneDNN itself never starts a thread. A Task divides its work into tiles, and the handler gives
// each tile to the library on one of XLA's threads. So there is one thread pool, and a result does not
// depend on which thread computed it.
package onednn

// #cgo CXXFLAGS: -std=c++20 -O2 -fopenmp-simd -fvisibility=hidden
// #cgo LDFLAGS: -ldl
// #include <stdlib.h>
// #include <onednn.h>
import "C"

import (
	"fmt"
	"sync"
	"unsafe"

	"torchtpu-go/internal/pjrt"
)

// Library says what the loaded oneDNN can do on this processor.
type Library struct {
	// HasBFloat16 is set if the processor multiplies bfloat16. Otherwise operands must be float32.
	HasBFloat16 bool
}

var loaded struct {
	sync.Mutex
	plugins map[*pjrt.Plugin]bool
}

// Load opens the library at a path, and gives the plugin the handler for its custom calls. That must
// come before any executable that has such a call is compiled, or loaded from the disk.
func Load(path string, plugin *pjrt.Plugin) (Library, error) {
	loaded.Lock()
	defer loaded.Unlock()
	if loaded.plugins == nil {
		name := C.CString(path)
		defer C.free(unsafe.Pointer(name))
		if failure := C.onednn_open(name); failure != nil {
			return Library{}, fmt.Errorf("oneDNN did not load: %s", C.GoString(failure))
		}
		loaded.plugins = map[*pjrt.Plugin]bool{}
	}
	if !loaded.plugins[plugin] {
		if err := plugin.RegisterHandler(handlerName, C.onednn_handler()); err != nil {
			return Library{}, err
		}
		loaded.plugins[plugin] = true
	}
	return Library{HasBFloat16: C.onednn_has_bfloat16() != 0}, nil
}
