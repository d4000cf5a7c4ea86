package optimized

import "reflect"

// Same reports whether two programs have the same instructions. The bytes of equal programs differ, in
// their ids and in the order of their maps.
func Same(left, right []byte) bool { return reflect.DeepEqual(instructions(left), instructions(right)) }

func instructions(program []byte) (all [][][]byte) {
	for _, computation := range parse(parse(program).last(configuredModule))[moduleComputations] {
		for _, data := range parse(computation)[computationInstructions] {
			in := parse(data)
			all = append(all, [][]byte{in.last(instructionOpcode), in.last(instructionShape), in.last(instructionLiteral), in.last(instructionOperands)})
		}
	}
	return all
}
