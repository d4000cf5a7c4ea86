package pjrt

// #include "binding.h"
import "C"

import "runtime"

// Topology describes hardware that a plugin can compile for without having it.
type Topology struct {
	plugin *Plugin
	handle *C.PJRT_TopologyDescription
}

// Memory is the compiler's account of one program, in bytes.
type Memory struct {
	Code, Arguments, Outputs, Aliased, Temporaries int
}

// NewTopology looks up a topology by the plugin's name for it, such as "v6e:2x2".
func (p *Plugin) NewTopology(name string) (*Topology, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.PJRT_TopologyDescription_Create_Args{struct_size: C.PJRT_TopologyDescription_Create_Args_STRUCT_SIZE}
	args.topology_name, args.topology_name_size = pinnedText(&pins, name)
	if err := call(p, p.api.PJRT_TopologyDescription_Create, &args); err != nil {
		return nil, err
	}
	return &Topology{p, args.topology}, nil
}

// Compile compiles StableHLO text for the topology, and reports the memory that it would need.
func (t *Topology) Compile(text string, options CompileOptions) (Memory, error) {
	p := t.plugin
	var pins runtime.Pinner
	defer pins.Unpin()
	args := C.PJRT_Compile_Args{
		struct_size: C.PJRT_Compile_Args_STRUCT_SIZE,
		topology:    t.handle,
		program:     pinnedProgram(&pins, text),
	}
	args.compile_options, args.compile_options_size = pinnedText(&pins, string(options.encode(false)))
	if err := call(p, p.api.PJRT_Compile, &args); err != nil {
		return Memory{}, err
	}
	stats := C.PJRT_Executable_GetCompiledMemoryStats_Args{
		struct_size: C.PJRT_Executable_GetCompiledMemoryStats_Args_STRUCT_SIZE,
		executable:  args.executable,
	}
	err := call(p, p.api.PJRT_Executable_GetCompiledMemoryStats, &stats)
	destroy := C.PJRT_Executable_Destroy_Args{struct_size: C.PJRT_Executable_Destroy_Args_STRUCT_SIZE, executable: args.executable}
	_ = call(p, p.api.PJRT_Executable_Destroy, &destroy)
	return Memory{
		Code:        int(stats.generated_code_size_in_bytes),
		Arguments:   int(stats.argument_size_in_bytes),
		Outputs:     int(stats.output_size_in_bytes),
		Aliased:     int(stats.alias_size_in_bytes),
		Temporaries: int(stats.temp_size_in_bytes),
	}, err
}

// Destroy frees the description.
func (t *Topology) Destroy() {
	args := C.PJRT_TopologyDescription_Destroy_Args{
		struct_size: C.PJRT_TopologyDescription_Destroy_Args_STRUCT_SIZE,
		topology:    t.handle,
	}
	_ = call(t.plugin, t.plugin.api.PJRT_TopologyDescription_Destroy, &args)
}
