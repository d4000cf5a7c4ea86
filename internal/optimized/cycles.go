package optimized

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strconv"
)

var cyclesInConfig = regexp.MustCompile(`"estimated_cycles":"(\d+)"`)

// EstimatedCycles adds up the compiler's estimates in an optimized program. A loop counts once for
// each trip, or just once if its trips depend on data.
func EstimatedCycles(program []byte) (int, error) {
	module := parse(parse(program).last(configuredModule))
	computations := computationsOf(module)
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
