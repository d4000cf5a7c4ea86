package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/target"
)

// moveNarrowFloatsAsBits has narrow floats moved as unsigned integers. XLA's CPU compiler would move them
// as float32, which changes the payload of a NaN. Such a float may well be the bytes of some other dtype,
// seen through a view.
var moveNarrowFloatsAsBits = target.Rewriting("move narrow floats as bits", movedAsBits)

// widenedMoves holds the operations that only move data, and that the compiler widens all the same.
var widenedMoves = []string{
	"stablehlo.slice", "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice", "stablehlo.concatenate", "stablehlo.pad", "stablehlo.select",
}

func movedAsBits(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	if !in.Overwrites() && !slices.Contains(widenedMoves, in.Name()) {
		return nil
	}
	dtype := in.Results()[0].DType
	if !dtype.IsFloat() || dtype.Size() >= 4 {
		return nil
	}
	bits := hlo.Unsigned(dtype.Size())
	for i, x := range operands {
		if x.DType() != dtype {
			continue
		}
		if producer, sources := x.Producer(); producer.Name() == "stablehlo.bitcast_convert" && sources[0].DType() == bits {
			operands[i] = sources[0]
		} else {
			operands[i] = x.Bitcast(bits)
		}
	}
	return []hlo.Value{in.Repeat(bits, operands...).Bitcast(dtype)}
}
