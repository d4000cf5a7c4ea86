package plan

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
)

// Field numbers of XLA's hlo.proto and xla_data.proto.
const (
	configuredModule                                          = 1
	moduleComputations, moduleEntry                           = 3, 6
	computationInstructions, computationID                    = 2, 5
	instructionOpcode, instructionLiteral                     = 2, 8
	instructionCalls, instructionConfig, literalSigned32Items = 38, 43, 4
)

var cyclesInConfig = regexp.MustCompile(`"estimated_cycles":"(\d+)"`)

// estimatedCycles adds up the compiler's estimates in an optimized program. A loop counts once for
// each trip, or just once if its trips depend on data.
func estimatedCycles(program []byte) (int, error) {
	module := parse(parse(program).last(configuredModule))
	computations := map[uint64][]message{}
	for _, data := range module[moduleComputations] {
		computation := parse(data)
		for _, instruction := range computation[computationInstructions] {
			id := computation.number(computationID)
			computations[id] = append(computations[id], parse(instruction))
		}
	}
	var cyclesOf func(computation uint64) int
	cyclesOf = func(computation uint64) (total int) {
		for _, instruction := range computations[computation] {
			calls := varints(instruction.last(instructionCalls))
			if match := cyclesInConfig.FindSubmatch(instruction.last(instructionConfig)); match != nil {
				// The largest int64 stands for unknown.
				if cycles, _ := strconv.Atoi(string(match[1])); cycles < math.MaxInt64 {
					total += cycles
				}
			} else if string(instruction.last(instructionOpcode)) == "while" {
				total += trips(computations[calls[1]]) * (cyclesOf(calls[0]) + cyclesOf(calls[1]))
			} else {
				for _, called := range calls {
					total += cyclesOf(called)
				}
			}
		}
		return total
	}
	entry := module.number(moduleEntry)
	if computations[entry] == nil {
		return 0, errors.New("libtpu's optimized program cannot be read")
	}
	return cyclesOf(entry), nil
}

// trips returns the bound of a loop's condition that only compares a counter with a constant.
func trips(condition []message) int {
	count := 1
	for _, instruction := range condition {
		if !slices.Contains([]string{"parameter", "get-tuple-element", "constant", "compare"}, string(instruction.last(instructionOpcode))) {
			return 1
		}
		for _, bound := range varints(parse(instruction.last(instructionLiteral)).last(literalSigned32Items)) {
			count = max(count, int(int32(bound)))
		}
	}
	return count
}

// message holds the payloads of each field of a protocol buffer.
type message map[protowire.Number][][]byte

func parse(data []byte) message {
	m := message{}
	for len(data) > 0 {
		field, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			return nil
		}
		_, _, tagSize := protowire.ConsumeTag(data)
		payload := data[tagSize:size]
		if kind == protowire.BytesType {
			payload, _ = protowire.ConsumeBytes(payload)
		}
		m[field], data = append(m[field], payload), data[size:]
	}
	return m
}

func (m message) last(field protowire.Number) []byte {
	if payloads := m[field]; payloads != nil {
		return payloads[len(payloads)-1]
	}
	return nil
}

func (m message) number(field protowire.Number) uint64 {
	number, _ := protowire.ConsumeVarint(m.last(field))
	return number
}

func varints(packed []byte) (numbers []uint64) {
	for {
		number, size := protowire.ConsumeVarint(packed)
		if size < 0 {
			return numbers
		}
		numbers, packed = append(numbers, number), packed[size:]
	}
}
