package pjrt

/*
#include <binding.h>

// The plugin's wheel has no header for this extension, so its layout is declared here.
typedef struct {
  size_t struct_size;
  const char* name;
  size_t name_size;
  void* handler;
  const char* platform;
  size_t platform_size;
  unsigned traits;
} handler_args;

typedef struct {
  PJRT_Extension_Base base;
  void *register_type, *add_user_data, *register_handler;
} ffi_extension;

static void* handler_registrar(const PJRT_Api* api) {
  for (PJRT_Extension_Base* each = api->extension_start; each; each = each->next) {
    if (each->type == PJRT_Extension_Type_FFI && each->struct_size >= sizeof(ffi_extension)) {
      return ((ffi_extension*)each)->register_handler;
    }
  }
  return NULL;
}
*/
import "C"

import (
	"errors"
	"runtime"
	"unsafe"
)

// RegisterHandler gives the CPU plugin the C function behind the custom calls with a name. The function
// takes a call frame of XLA's foreign function interface.
func (p *Plugin) RegisterHandler(name string, handler unsafe.Pointer) error {
	register := C.handler_registrar(p.api)
	if register == nil {
		return errors.New("the plugin takes no handlers for custom calls")
	}
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.handler_args{struct_size: C.sizeof_handler_args, handler: handler}
	args.name, args.name_size = pinnedText(&pins, name)
	args.platform, args.platform_size = pinnedText(&pins, "Host")
	return call(p, (*byte)(register), &args)
}
