package graph

import (
	"slices"
	"sync/atomic"
)

// Fault is one failure of a check.
type Fault struct {
	Check  *Check
	Caller Caller
	// IsSeen is set once any thread has been given the error.
	IsSeen atomic.Bool
}

// Spread takes the verdict of a launch that has ended, and marks the outputs that depend on a failed
// check or on a marked input. It returns the new faults. Earlier launches must have been spread.
//
// A check on an operand that is already marked has judged made-up values, and so counts for nothing.
func (l *Launch) Spread(verdict []byte) (faults []*Fault) {
	if l.Exact == nil {
		l.Outputs[0].Fault = l.Inputs[0].Fault
		return nil
	}
	if !l.HasFaultyInput() && !slices.ContainsFunc(verdict, func(failed byte) bool { return failed != 0 }) {
		return nil
	}
	computed, operands, check := []*Fault{nil}, l.Exact.operands, 0
	for _, kernel := range l.Exact.Kernels {
		var inherited, own *Fault
		count := kernel.operandCount()
		for _, r := range operands[:count] {
			if inherited == nil && r.isInput() {
				inherited = l.Inputs[r.input()].Fault
			} else if inherited == nil {
				inherited = computed[r]
			}
		}
		operands = operands[count:]
		for i := range kernel.Checks {
			if verdict[check] != 0 && inherited == nil && own == nil {
				own = &Fault{Check: &kernel.Checks[i], Caller: l.Checks[check]}
				faults = append(faults, own)
			}
			check++
		}
		for output := range kernel.Outputs {
			if own != nil && !slices.Contains(kernel.Restored, output) {
				computed = append(computed, own)
			} else {
				computed = append(computed, inherited)
			}
		}
	}
	for i, r := range l.Exact.outputs {
		l.Outputs[i].Fault = computed[r]
	}
	return faults
}

// HasFaultyInput reports whether an input depends on data that failed a check.
func (l *Launch) HasFaultyInput() bool {
	return slices.ContainsFunc(l.Inputs, func(input *Cell) bool { return input.Fault != nil })
}
