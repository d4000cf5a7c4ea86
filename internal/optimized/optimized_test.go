package optimized

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
)

// The builders below spell out XLA's field numbers, so that a wrong constant in proto.go fails the tests.

func bytesField(field protowire.Number, parts ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, field, protowire.BytesType), slices.Concat(parts...))
}

func numberField(field protowire.Number, number uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, field, protowire.VarintType), number)
}

func packedField(field protowire.Number, numbers ...int) []byte {
	var packed []byte
	for _, number := range numbers {
		packed = protowire.AppendVarint(packed, uint64(number))
	}
	return bytesField(field, packed)
}

func instruction(opcode string, fields ...[]byte) []byte {
	return bytesField(2, bytesField(2, []byte(opcode)), slices.Concat(fields...))
}

func shape(dims ...int) []byte         { return bytesField(3, packedField(3, dims...)) }
func literal(value int) []byte         { return bytesField(8, packedField(4, value)) }
func operands(ids ...int) []byte       { return packedField(36, ids...) }
func calls(computations ...int) []byte { return packedField(38, computations...) }

func costs(cycles int) []byte {
	return bytesField(43, fmt.Appendf(nil, `{"window_config":{"estimated_cycles":"%d"}}`, cycles))
}

func computation(id uint64, instructions ...[]byte) []byte {
	return bytesField(3, slices.Concat(instructions...), numberField(5, id))
}

// program returns a module whose entry is the computation with the id 1.
func program(computations ...[]byte) []byte {
	return bytesField(1, slices.Concat(computations...), numberField(6, 1))
}

// loop returns a program that is one loop, whose body costs 10 cycles.
func loop(condition ...[]byte) []byte {
	return program(
		computation(1, instruction("while", calls(2, 3))),
		computation(2, instruction("fusion", costs(10))),
		computation(3, condition...),
	)
}

func TestEstimatedCycles(t *testing.T) {
	counter, callee := instruction("get-tuple-element"), computation(2, instruction("add", costs(7)))
	for name, test := range map[string]struct {
		program []byte
		want    int
	}{
		"a sum":                    {program(computation(1, instruction("fusion", costs(3)), instruction("copy"), instruction("dot", costs(40)))), 43},
		"an unknown cost":          {program(computation(1, instruction("fusion", costs(3)), instruction("custom-call", costs(math.MaxInt64)))), 3},
		"two calls":                {program(computation(1, instruction("call", calls(2)), instruction("call", calls(2))), callee), 14},
		"a fusion with its cost":   {program(computation(1, instruction("fusion", calls(2), costs(100))), callee), 100},
		"an unused computation":    {program(computation(1, instruction("copy")), callee), 0},
		"a counted loop":           {loop(counter, instruction("constant", literal(300)), instruction("compare", costs(1))), 300 * 11},
		"a loop that data decides": {loop(counter, instruction("constant", literal(300)), instruction("reduce"), instruction("compare")), 10},
		"a negative bound":         {loop(counter, instruction("constant", literal(-5)), instruction("compare")), 10},
	} {
		if got, err := EstimatedCycles(test.program); got != test.want || err != nil {
			t.Errorf("%s: got %d cycles and the error %v, want %d", name, got, err, test.want)
		}
	}
}

func TestAProgramThatCannotBeReadHasNoEstimate(t *testing.T) {
	whole := program(computation(1, instruction("fusion", costs(3))))
	for name, data := range map[string][]byte{
		"nothing":  nil,
		"text":     []byte("HloModule main"),
		"half":     whole[:len(whole)/2],
		"no entry": program(computation(2, instruction("fusion", costs(3)))),
	} {
		if cycles, err := EstimatedCycles(data); err == nil {
			t.Errorf("%s gave %d cycles", name, cycles)
		}
	}
}

func TestSameComparesInstructionsButNotTheirNames(t *testing.T) {
	build := func(name, opcode string, size, value, operand int) []byte {
		return program(computation(1,
			instruction("constant", shape(size), literal(value)),
			instruction(opcode, bytesField(1, []byte(name)), shape(size), operands(operand)),
		))
	}
	first := build("negate.1", "negate", 4, 7, 0)
	for change, test := range map[string]struct {
		program []byte
		same    bool
	}{
		"name":    {build("negate.9", "negate", 4, 7, 0), true},
		"opcode":  {build("negate.1", "abs", 4, 7, 0), false},
		"shape":   {build("negate.1", "negate", 5, 7, 0), false},
		"literal": {build("negate.1", "negate", 4, 8, 0), false},
		"operand": {build("negate.1", "negate", 4, 7, 1), false},
		"length":  {program(computation(1, instruction("constant", shape(4), literal(7)))), false},
	} {
		if got := Same(first, test.program); got != test.same {
			t.Errorf("with another %s, Same gave %v", change, got)
		}
	}
}
