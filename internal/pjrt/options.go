package pjrt

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// CompileOptions are the few fields of XLA's CompileOptionsProto that we set.
type CompileOptions struct {
	// Flags override XLA's debug options by name, with bools or ints. An unknown name is a compile error.
	Flags map[string]any
}

func (o CompileOptions) encode(portable bool) []byte {
	const (
		buildOptions, compilePortable, overrides = 3, 4, 7
		replicas, partitions                     = 4, 5
		name, value, boolean, integer            = 1, 2, 2, 3
	)
	// The CPU plugin aborts if either count is left out.
	message := appendBytes(nil, buildOptions, appendVarint(appendVarint(nil, replicas, 1), partitions, 1))
	message = appendVarint(message, compilePortable, protowire.EncodeBool(portable))
	for _, flag := range slices.Sorted(maps.Keys(o.Flags)) {
		setting := appendVarint(nil, boolean, protowire.EncodeBool(o.Flags[flag] == true))
		if number, isInt := o.Flags[flag].(int); isInt {
			setting = appendVarint(nil, integer, uint64(number))
		}
		message = appendBytes(message, overrides, appendBytes(appendBytes(nil, name, []byte(flag)), value, setting))
	}
	return message
}

func appendVarint(message []byte, field protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(message, field, protowire.VarintType), value)
}

func appendBytes(message []byte, field protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, field, protowire.BytesType), value)
}
