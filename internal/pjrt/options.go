package pjrt

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// CompileOptions are the few fields of XLA's CompileOptionsProto that we set.
type CompileOptions struct {
	// Flags override XLA's debug options by name, with bools, ints or text. An unknown name is a compile error.
	Flags map[string]any
	// Devices holds the id of each replica's device. Without any there is one replica, for any device.
	Devices []int
	// TuplesArguments has the executable take its arguments in one tuple. They are still passed to it one by one.
	TuplesArguments bool
}

// Encode returns the message. A portable executable runs on any one device.
func (o CompileOptions) Encode(portable bool) []byte {
	const (
		tupled, buildOptions, compilePortable, overrides = 2, 3, 4, 7
		replicas, partitions, deviceAssignment           = 4, 5, 9
		name, value, text, boolean, integer              = 1, 2, 1, 2, 3
	)
	// The CPU plugin aborts if either count is left out.
	build := appendVarint(appendVarint(nil, replicas, uint64(max(len(o.Devices), 1))), partitions, 1)
	if o.Devices != nil {
		build = appendBytes(build, deviceAssignment, o.assignment())
	}
	message := appendVarint(appendBytes(nil, buildOptions, build), compilePortable, protowire.EncodeBool(portable && o.Devices == nil))
	if o.TuplesArguments {
		message = appendVarint(message, tupled, 1)
	}
	for _, flag := range slices.Sorted(maps.Keys(o.Flags)) {
		var setting []byte
		switch choice := o.Flags[flag].(type) {
		case bool:
			setting = appendVarint(nil, boolean, protowire.EncodeBool(choice))
		case int:
			setting = appendVarint(nil, integer, uint64(choice))
		case string:
			setting = appendBytes(nil, text, []byte(choice))
		}
		message = appendBytes(message, overrides, appendBytes(appendBytes(nil, name, []byte(flag)), value, setting))
	}
	return message
}

// assignment encodes a DeviceAssignmentProto.
func (o CompileOptions) assignment() []byte {
	const replicaCount, computationCount, computations, deviceIDs = 1, 2, 3, 1
	var ids []byte
	for _, id := range o.Devices {
		ids = appendVarint(ids, deviceIDs, uint64(id))
	}
	return appendBytes(appendVarint(appendVarint(nil, replicaCount, uint64(len(o.Devices))), computationCount, 1), computations, ids)
}

func appendVarint(message []byte, field protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(message, field, protowire.VarintType), value)
}

func appendBytes(message []byte, field protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, field, protowire.BytesType), value)
}
