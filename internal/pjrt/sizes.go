package pjrt

// #include <binding.h>
import "C"

import (
	"fmt"
	"regexp"
	"strconv"
	"unsafe"
)

var leastSize = regexp.MustCompile(`size: expected (\d+), got 0`)

// Misfits asks the plugin how large it wants the arguments of each call that we make, and names the calls for
// which ours are smaller. A plugin answers a call of size zero with an error that has the size.
func (p *Plugin) Misfits() (misfits []string) {
	check := func(name string, function unsafe.Pointer, size int) {
		var empty [64]C.size_t
		err := p.errorOf(C.invoke_as_is(function, unsafe.Pointer(&empty)))
		if err != nil && ifOffered(err) == nil {
			return
		}
		if answer := leastSize.FindStringSubmatch(fmt.Sprint(err)); answer == nil {
			misfits = append(misfits, name+" did not say what it needs")
		} else if least, _ := strconv.Atoi(answer[1]); least > size+C.SPARE_BYTES {
			misfits = append(misfits, fmt.Sprintf("%s needs %d bytes, and gets %d", name, least, size+C.SPARE_BYTES))
		}
	}
	check("PJRT_Buffer_Destroy", unsafe.Pointer(p.api.PJRT_Buffer_Destroy), C.PJRT_Buffer_Destroy_Args_STRUCT_SIZE)
	check("PJRT_Buffer_OpaqueDeviceMemoryDataPointer", unsafe.Pointer(p.api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer), C.PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args_STRUCT_SIZE)
	check("PJRT_Buffer_ReadyEvent", unsafe.Pointer(p.api.PJRT_Buffer_ReadyEvent), C.PJRT_Buffer_ReadyEvent_Args_STRUCT_SIZE)
	check("PJRT_Buffer_ToHostBuffer", unsafe.Pointer(p.api.PJRT_Buffer_ToHostBuffer), C.PJRT_Buffer_ToHostBuffer_Args_STRUCT_SIZE)
	check("PJRT_Client_AddressableDevices", unsafe.Pointer(p.api.PJRT_Client_AddressableDevices), C.PJRT_Client_AddressableDevices_Args_STRUCT_SIZE)
	check("PJRT_Client_BufferFromHostBuffer", unsafe.Pointer(p.api.PJRT_Client_BufferFromHostBuffer), C.PJRT_Client_BufferFromHostBuffer_Args_STRUCT_SIZE)
	check("PJRT_Client_Compile", unsafe.Pointer(p.api.PJRT_Client_Compile), C.PJRT_Client_Compile_Args_STRUCT_SIZE)
	check("PJRT_Client_Create", unsafe.Pointer(p.api.PJRT_Client_Create), C.PJRT_Client_Create_Args_STRUCT_SIZE)
	check("PJRT_Client_CreateUninitializedBuffer", unsafe.Pointer(p.api.PJRT_Client_CreateUninitializedBuffer), C.PJRT_Client_CreateUninitializedBuffer_Args_STRUCT_SIZE)
	check("PJRT_Client_PlatformName", unsafe.Pointer(p.api.PJRT_Client_PlatformName), C.PJRT_Client_PlatformName_Args_STRUCT_SIZE)
	check("PJRT_Compile", unsafe.Pointer(p.api.PJRT_Compile), C.PJRT_Compile_Args_STRUCT_SIZE)
	check("PJRT_DeviceDescription_Attributes", unsafe.Pointer(p.api.PJRT_DeviceDescription_Attributes), C.PJRT_DeviceDescription_Attributes_Args_STRUCT_SIZE)
	check("PJRT_DeviceDescription_Id", unsafe.Pointer(p.api.PJRT_DeviceDescription_Id), C.PJRT_DeviceDescription_Id_Args_STRUCT_SIZE)
	check("PJRT_DeviceDescription_Kind", unsafe.Pointer(p.api.PJRT_DeviceDescription_Kind), C.PJRT_DeviceDescription_Kind_Args_STRUCT_SIZE)
	check("PJRT_Device_GetDescription", unsafe.Pointer(p.api.PJRT_Device_GetDescription), C.PJRT_Device_GetDescription_Args_STRUCT_SIZE)
	check("PJRT_Device_MemoryStats", unsafe.Pointer(p.api.PJRT_Device_MemoryStats), C.PJRT_Device_MemoryStats_Args_STRUCT_SIZE)
	check("PJRT_Error_GetCode", unsafe.Pointer(p.api.PJRT_Error_GetCode), C.PJRT_Error_GetCode_Args_STRUCT_SIZE)
	check("PJRT_Event_Await", unsafe.Pointer(p.api.PJRT_Event_Await), C.PJRT_Event_Await_Args_STRUCT_SIZE)
	check("PJRT_Event_Destroy", unsafe.Pointer(p.api.PJRT_Event_Destroy), C.PJRT_Event_Destroy_Args_STRUCT_SIZE)
	check("PJRT_Event_IsReady", unsafe.Pointer(p.api.PJRT_Event_IsReady), C.PJRT_Event_IsReady_Args_STRUCT_SIZE)
	check("PJRT_Executable_DeserializeAndLoad", unsafe.Pointer(p.api.PJRT_Executable_DeserializeAndLoad), C.PJRT_Executable_DeserializeAndLoad_Args_STRUCT_SIZE)
	check("PJRT_Executable_Destroy", unsafe.Pointer(p.api.PJRT_Executable_Destroy), C.PJRT_Executable_Destroy_Args_STRUCT_SIZE)
	check("PJRT_Executable_GetCompiledMemoryStats", unsafe.Pointer(p.api.PJRT_Executable_GetCompiledMemoryStats), C.PJRT_Executable_GetCompiledMemoryStats_Args_STRUCT_SIZE)
	check("PJRT_Executable_OptimizedProgram", unsafe.Pointer(p.api.PJRT_Executable_OptimizedProgram), C.PJRT_Executable_OptimizedProgram_Args_STRUCT_SIZE)
	check("PJRT_Executable_Serialize", unsafe.Pointer(p.api.PJRT_Executable_Serialize), C.PJRT_Executable_Serialize_Args_STRUCT_SIZE)
	check("PJRT_LoadedExecutable_Destroy", unsafe.Pointer(p.api.PJRT_LoadedExecutable_Destroy), C.PJRT_LoadedExecutable_Destroy_Args_STRUCT_SIZE)
	check("PJRT_LoadedExecutable_Execute", unsafe.Pointer(p.api.PJRT_LoadedExecutable_Execute), C.PJRT_LoadedExecutable_Execute_Args_STRUCT_SIZE)
	check("PJRT_LoadedExecutable_GetExecutable", unsafe.Pointer(p.api.PJRT_LoadedExecutable_GetExecutable), C.PJRT_LoadedExecutable_GetExecutable_Args_STRUCT_SIZE)
	check("PJRT_Plugin_Initialize", unsafe.Pointer(p.api.PJRT_Plugin_Initialize), C.PJRT_Plugin_Initialize_Args_STRUCT_SIZE)
	check("PJRT_TopologyDescription_Create", unsafe.Pointer(p.api.PJRT_TopologyDescription_Create), C.PJRT_TopologyDescription_Create_Args_STRUCT_SIZE)
	check("PJRT_TopologyDescription_Destroy", unsafe.Pointer(p.api.PJRT_TopologyDescription_Destroy), C.PJRT_TopologyDescription_Destroy_Args_STRUCT_SIZE)
	return misfits
}

// Version returns the minor version of the interface that the plugin was built with.
func (p *Plugin) Version() int { return int(p.api.pjrt_api_version.minor_version) }
