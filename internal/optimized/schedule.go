package optimized

import (
	"errors"
	"slices"
	"strings"
)

// More field numbers of hlo.proto and xla_data.proto.
const (
	moduleSchedule, moduleAliases, aliasEntries        = 7, 8, 1
	scheduleSequences, mapKey, mapValue, sequenceIDs   = 1, 1, 2, 1
	instructionID, instructionTarget                   = 35, 28
	instructionMetadata, metadataName, shapeDimensions = 7, 2, 3
)

// Instruction is one of the entry computation's.
type Instruction struct {
	Opcode string `json:"opcode"`
	// Holds lists the distinct opcodes within it, and the name of a custom call.
	Holds []string `json:"holds"`
	// Origin is the op that it came from, and Operands holds the place of each of those in the schedule.
	Origin   string `json:"origin"`
	Operands []int  `json:"operands"`
	// Elements is one for a tuple.
	Elements int `json:"elements"`
}

// Schedule is an optimized program in the order in which it runs.
type Schedule struct {
	Instructions []Instruction `json:"instructions"`
	// Aliases counts the results that take an argument's memory.
	Aliases int `json:"aliases"`
}

// ScheduleOf reads an optimized program that has been scheduled.
func ScheduleOf(program []byte) (s Schedule, err error) {
	module := parse(parse(program).last(configuredModule))
	computations, byID := computationsOf(module), map[uint64]message{}
	for _, instruction := range computations[module.number(moduleEntry)] {
		byID[instruction.number(instructionID)] = instruction
	}
	var order []uint64
	for _, data := range parse(module.last(moduleSchedule))[scheduleSequences] {
		if entry := parse(data); entry.number(mapKey) == module.number(moduleEntry) {
			order = varints(parse(entry.last(mapValue)).last(sequenceIDs))
		}
	}
	if len(order) == 0 || len(order) != len(byID) {
		return s, errors.New("the optimized program has no schedule that can be read")
	}
	var contents func(message) []string
	contents = func(instruction message) []string {
		held := strings.Fields(string(instruction.last(instructionTarget)))
		for _, called := range varints(instruction.last(instructionCalls)) {
			for _, inner := range computations[called] {
				held = append(append(held, string(inner.last(instructionOpcode))), contents(inner)...)
			}
		}
		slices.Sort(held)
		return slices.Compact(held)
	}
	// An id has its computation's in its high half in some lists, and not in others.
	places := map[uint32]int{}
	for place, id := range order {
		places[uint32(id)] = place
	}
	s.Instructions = make([]Instruction, len(order))
	for id, m := range byID {
		in := Instruction{
			Opcode: string(m.last(instructionOpcode)), Holds: contents(m), Origin: string(parse(m.last(instructionMetadata)).last(metadataName)), Elements: 1,
		}
		for _, operand := range varints(m.last(instructionOperands)) {
			in.Operands = append(in.Operands, places[uint32(operand)])
		}
		for _, size := range varints(parse(m.last(instructionShape)).last(shapeDimensions)) {
			in.Elements *= int(size)
		}
		s.Instructions[places[uint32(id)]] = in
	}
	s.Aliases = len(parse(module.last(moduleAliases))[aliasEntries])
	return s, nil
}
