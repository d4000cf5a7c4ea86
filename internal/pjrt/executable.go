package pjrt

// #include <binding.h>
import "C"

import (
	"runtime"
	"slices"
	"unsafe"
)

// Executable is a compiled program that any of its client's devices can run.
type Executable struct {
	plugin  *Plugin
	handle  *C.PJRT_LoadedExecutable
	outputs int
}

func pinnedProgram(pins *runtime.Pinner, text string) *C.PJRT_Program {
	program := C.PJRT_Program{struct_size: C.PJRT_Program_STRUCT_SIZE}
	program.code, program.code_size = pinnedText(pins, text)
	program.format, program.format_size = pinnedText(pins, "mlir")
	pins.Pin(&program)
	return &program
}

// Compile compiles StableHLO text whose main function has the given number of results.
func (c *Client) Compile(text string, outputs int, options CompileOptions) (*Executable, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.PJRT_Client_Compile_Args{
		struct_size: C.PJRT_Client_Compile_Args_STRUCT_SIZE,
		client:      c.handle,
		program:     pinnedProgram(&pins, text),
	}
	args.compile_options, args.compile_options_size = pinnedText(&pins, string(options.Encode(true)))
	if err := call(c.plugin, c.plugin.api.PJRT_Client_Compile, &args); err != nil {
		return nil, err
	}
	return &Executable{c.plugin, args.executable, outputs}, nil
}

// unloaded shows a reader the executable apart from its devices.
func unloaded[T any](e *Executable, read func(*C.PJRT_Executable) (T, error)) (none T, err error) {
	p := e.plugin
	inner := C.PJRT_LoadedExecutable_GetExecutable_Args{
		struct_size: C.PJRT_LoadedExecutable_GetExecutable_Args_STRUCT_SIZE, loaded_executable: e.handle,
	}
	if err := call(p, p.api.PJRT_LoadedExecutable_GetExecutable, &inner); err != nil {
		return none, err
	}
	destroy := C.PJRT_Executable_Destroy_Args{struct_size: C.PJRT_Executable_Destroy_Args_STRUCT_SIZE, executable: inner.executable}
	defer call(p, p.api.PJRT_Executable_Destroy, &destroy)
	return read(inner.executable)
}

// Serialize returns bytes from which Deserialize rebuilds the executable.
func (e *Executable) Serialize() ([]byte, error) {
	return unloaded(e, func(inner *C.PJRT_Executable) ([]byte, error) {
		args := C.PJRT_Executable_Serialize_Args{struct_size: C.PJRT_Executable_Serialize_Args_STRUCT_SIZE, executable: inner}
		if err := call(e.plugin, e.plugin.api.PJRT_Executable_Serialize, &args); err != nil {
			return nil, err
		}
		defer C.invoke_void(unsafe.Pointer(args.serialized_executable_deleter), unsafe.Pointer(args.serialized_executable))
		return slices.Clone(unsafe.Slice((*byte)(unsafe.Pointer(args.serialized_bytes)), args.serialized_bytes_size)), nil
	})
}

// Optimized returns the final program, as XLA's HloModuleProtoWithConfig.
func (e *Executable) Optimized() ([]byte, error) { return unloaded(e, e.plugin.optimizedProgram) }

// Memory returns the compiler's account of one launch, or zeros if the plugin keeps none.
func (e *Executable) Memory() (Memory, error) {
	memory, err := unloaded(e, e.plugin.memoryOf)
	return memory, ifOffered(err)
}

// Deserialize loads what Serialize returned. Damaged bytes may crash the plugin, or give wrong values.
func (c *Client) Deserialize(data []byte, outputs int) (*Executable, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.PJRT_Executable_DeserializeAndLoad_Args{
		struct_size:                C.PJRT_Executable_DeserializeAndLoad_Args_STRUCT_SIZE,
		client:                     c.handle,
		serialized_executable:      (*C.char)(pinned(&pins, data)),
		serialized_executable_size: C.size_t(len(data)),
	}
	if err := call(c.plugin, c.plugin.api.PJRT_Executable_DeserializeAndLoad, &args); err != nil {
		return nil, err
	}
	return &Executable{c.plugin, args.loaded_executable, outputs}, nil
}

// Execute starts the program and returns without waiting for it. Inputs that the program aliases to
// outputs are donated: whatever the outcome, they may only be destroyed afterwards.
func (e *Executable) Execute(device Device, inputs []Buffer) ([]Buffer, Event, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	// The spare slot keeps both lists addressable when they are empty.
	handles := make([]*C.PJRT_Buffer, len(inputs)+e.outputs+1)
	for i, input := range inputs {
		handles[i] = input.handle
	}
	frame := &struct {
		options         C.PJRT_ExecuteOptions
		_               [C.SPARE_BYTES]byte
		inputs, outputs **C.PJRT_Buffer
		done            *C.PJRT_Event
	}{inputs: (**C.PJRT_Buffer)(pinned(&pins, handles)), outputs: &handles[len(inputs)]}
	frame.options.struct_size = C.PJRT_ExecuteOptions_STRUCT_SIZE + C.SPARE_BYTES
	pins.Pin(frame)
	args := C.PJRT_LoadedExecutable_Execute_Args{
		struct_size:            C.PJRT_LoadedExecutable_Execute_Args_STRUCT_SIZE,
		executable:             e.handle,
		options:                &frame.options,
		argument_lists:         &frame.inputs,
		num_devices:            1,
		num_args:               C.size_t(len(inputs)),
		output_lists:           &frame.outputs,
		device_complete_events: &frame.done,
		execute_device:         device.handle,
	}
	if err := call(e.plugin, e.plugin.api.PJRT_LoadedExecutable_Execute, &args); err != nil {
		return nil, Event{}, err
	}
	outputs := make([]Buffer, e.outputs)
	for i := range outputs {
		outputs[i] = Buffer{e.plugin, handles[len(inputs)+i]}
	}
	return outputs, Event{e.plugin, frame.done}, nil
}

// Destroy frees the executable. Its launches must have ended.
func (e *Executable) Destroy() {
	args := C.PJRT_LoadedExecutable_Destroy_Args{
		struct_size: C.PJRT_LoadedExecutable_Destroy_Args_STRUCT_SIZE,
		executable:  e.handle,
	}
	_ = call(e.plugin, e.plugin.api.PJRT_LoadedExecutable_Destroy, &args)
}

// HasEnded reports whether Await would return at once. A plugin that cannot say is taken to be busy.
func (e Event) HasEnded() bool {
	args := C.PJRT_Event_IsReady_Args{struct_size: C.PJRT_Event_IsReady_Args_STRUCT_SIZE, event: e.handle}
	return call(e.plugin, e.plugin.api.PJRT_Event_IsReady, &args) == nil && bool(args.is_ready)
}
