// Package optimized reads the program that XLA has made of ours, which is an HloModuleProtoWithConfig.
package optimized

import "google.golang.org/protobuf/encoding/protowire"

// Field numbers of XLA's hlo.proto and xla_data.proto.
const (
	configuredModule                                          = 1
	moduleComputations, moduleEntry                           = 3, 6
	computationInstructions, computationID                    = 2, 5
	instructionOpcode, instructionLiteral                     = 2, 8
	instructionCalls, instructionConfig, literalSigned32Items = 38, 43, 4
	instructionShape, instructionOperands                     = 3, 36
)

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

// computationsOf returns the instructions of each of a module's computations, by its id.
func computationsOf(module message) map[uint64][]message {
	computations := map[uint64][]message{}
	for _, data := range module[moduleComputations] {
		computation := parse(data)
		for _, instruction := range computation[computationInstructions] {
			id := computation.number(computationID)
			computations[id] = append(computations[id], parse(instruction))
		}
	}
	return computations
}
