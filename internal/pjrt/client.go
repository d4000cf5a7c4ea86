package pjrt

// #include <binding.h>
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"
)

// Client owns a plugin's devices.
type Client struct {
	plugin *Plugin
	handle *C.PJRT_Client
	// Platform is the plugin's own name for its hardware, such as "cpu", "cuda" or "tpu".
	Platform string
	Devices  []Device
}

// Device is one device that this process can address.
type Device struct {
	client *Client
	handle *C.PJRT_Device
	// Kind names the hardware, such as "TPU v6 lite".
	Kind string
	// ID is the same in every process of a job.
	ID int
	// Place holds a TPU's coordinates in its slice, and then its core on the chip.
	Place []int
}

// NewClient starts the plugin's devices. Option values are ints, lists of ints, floats, bools or strings.
// With a store, the clients of several processes join.
func (p *Plugin) NewClient(options map[string]any, store Store) (*Client, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	create := C.PJRT_Client_Create_Args{
		struct_size:    C.PJRT_Client_Create_Args_STRUCT_SIZE,
		create_options: (*C.PJRT_NamedValue)(pinned(&pins, namedValues(&pins, options))),
		num_options:    C.size_t(len(options)),
	}
	if store != nil {
		useStore(&create, store)
	}
	if err := call(p, p.api.PJRT_Client_Create, &create); err != nil {
		return nil, err
	}
	c := &Client{plugin: p, handle: create.client}

	name := C.PJRT_Client_PlatformName_Args{struct_size: C.PJRT_Client_PlatformName_Args_STRUCT_SIZE, client: c.handle}
	if err := call(p, p.api.PJRT_Client_PlatformName, &name); err != nil {
		return nil, err
	}
	c.Platform = goString(name.platform_name, name.platform_name_size)

	list := C.PJRT_Client_AddressableDevices_Args{
		struct_size: C.PJRT_Client_AddressableDevices_Args_STRUCT_SIZE,
		client:      c.handle,
	}
	if err := call(p, p.api.PJRT_Client_AddressableDevices, &list); err != nil {
		return nil, err
	}
	for _, handle := range unsafe.Slice(list.addressable_devices, list.num_addressable_devices) {
		d := Device{client: c, handle: handle}
		if err := d.describe(); err != nil {
			return nil, err
		}
		c.Devices = append(c.Devices, d)
	}
	return c, nil
}

// Plugin returns the plugin that made the client.
func (c *Client) Plugin() *Plugin { return c.plugin }

// PluginPath returns the file that the client's plugin was loaded from.
func (c *Client) PluginPath() string { return c.plugin.path }

func (d *Device) describe() error {
	p := d.client.plugin
	get := C.PJRT_Device_GetDescription_Args{struct_size: C.PJRT_Device_GetDescription_Args_STRUCT_SIZE, device: d.handle}
	if err := call(p, p.api.PJRT_Device_GetDescription, &get); err != nil {
		return err
	}
	kind := C.PJRT_DeviceDescription_Kind_Args{struct_size: C.PJRT_DeviceDescription_Kind_Args_STRUCT_SIZE, device_description: get.device_description}
	id := C.PJRT_DeviceDescription_Id_Args{struct_size: C.PJRT_DeviceDescription_Id_Args_STRUCT_SIZE, device_description: get.device_description}
	list := C.PJRT_DeviceDescription_Attributes_Args{
		struct_size: C.PJRT_DeviceDescription_Attributes_Args_STRUCT_SIZE, device_description: get.device_description,
	}
	err := errors.Join(call(p, p.api.PJRT_DeviceDescription_Kind, &kind), call(p, p.api.PJRT_DeviceDescription_Id, &id),
		call(p, p.api.PJRT_DeviceDescription_Attributes, &list))
	d.Kind, d.ID = goString(kind.device_kind, kind.device_kind_size), int(id.id)
	var coordinates, core []int
	for _, attribute := range unsafe.Slice(list.attributes, list.num_attributes) {
		switch name, union := goString(attribute.name, attribute.name_size), unsafe.Pointer(&attribute.anon0); {
		case name == "coords" && attribute._type == C.PJRT_NamedValue_kInt64List:
			coordinates = unsafe.Slice(*(**int)(union), attribute.value_size)
		case name == "core_on_chip" && attribute._type == C.PJRT_NamedValue_kInt64:
			core = []int{*(*int)(union)}
		}
	}
	d.Place = slices.Concat(coordinates, core)
	return err
}

// MemoryStats is the plugin's account of a device's memory, in bytes. What it does not know is zero.
type MemoryStats struct{ Reserved, PeakReserved, Limit int }

func (d Device) MemoryStats() (MemoryStats, error) {
	p := d.client.plugin
	args := C.PJRT_Device_MemoryStats_Args{struct_size: C.PJRT_Device_MemoryStats_Args_STRUCT_SIZE, device: d.handle}
	if err := call(p, p.api.PJRT_Device_MemoryStats, &args); err != nil {
		return MemoryStats{}, ifOffered(err)
	}
	ifSet := func(bytes C.int64_t, isSet C.bool) int {
		if !isSet {
			return 0
		}
		return int(bytes)
	}
	// A TPU counts the temporaries of its programs apart from its buffers, as reserved bytes.
	held := int(args.bytes_in_use) + ifSet(args.bytes_reserved, args.bytes_reserved_is_set)
	peak := ifSet(args.peak_bytes_in_use, args.peak_bytes_in_use_is_set) + ifSet(args.peak_bytes_reserved, args.peak_bytes_reserved_is_set)
	return MemoryStats{
		Reserved:     max(held, ifSet(args.pool_bytes, args.pool_bytes_is_set)),
		PeakReserved: max(peak, ifSet(args.peak_pool_bytes, args.peak_pool_bytes_is_set)),
		Limit:        ifSet(args.bytes_limit, args.bytes_limit_is_set),
	}, nil
}

func namedValues(pins *runtime.Pinner, options map[string]any) []C.PJRT_NamedValue {
	var values []C.PJRT_NamedValue
	for name, option := range options {
		value := C.PJRT_NamedValue{struct_size: C.PJRT_NamedValue_STRUCT_SIZE, value_size: 1}
		value.name, value.name_size = pinnedText(pins, name)
		union := unsafe.Pointer(&value.anon0)
		switch option := option.(type) {
		case int:
			value._type, *(*int)(union) = C.PJRT_NamedValue_kInt64, option
		case float64:
			value._type, *(*float32)(union) = C.PJRT_NamedValue_kFloat, float32(option)
		case bool:
			value._type, *(*bool)(union) = C.PJRT_NamedValue_kBool, option
		case string:
			// The union is plain bytes to Go, so the address is stored as a number.
			value._type, value.value_size = C.PJRT_NamedValue_kString, C.size_t(len(option))
			*(*uintptr)(union) = uintptr(pinned(pins, []byte(option)))
		case []int:
			value._type, value.value_size = C.PJRT_NamedValue_kInt64List, C.size_t(len(option))
			*(*uintptr)(union) = uintptr(pinned(pins, option))
		default:
			panic(fmt.Sprintf("pjrt: client option %s has type %T", name, option))
		}
		values = append(values, value)
	}
	return values
}
