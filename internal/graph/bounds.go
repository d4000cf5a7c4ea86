package graph

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// To learn whether a check has failed takes a read from the device. But the host has seen every index that was
// uploaded, and can follow their bounds through slices, shifts and masks. So most checks are known to pass
// before they are launched, and their verdicts need never be read.

// bounderOf returns a Bounder for a kernel's checks and its integer outputs, or nil.
func bounderOf(k *Kernel) *hlo.Bounder {
	// Other ranks supply what a collective gives.
	if k.Collective != nil {
		return nil
	}
	return k.Func.Bounder(func(result int, t hlo.Type) bool { return result >= len(k.Outputs) || t.DType.IsInteger() })
}

// bound gives the node's outputs their bounds, and says of each check whether it may fail.
func (n *node) bound() {
	if count := len(n.kernel.Checks); count > 0 {
		n.mayFail = slices.Repeat([]bool{true}, count)
	}
	if n.kernel.bounder == nil {
		return
	}
	n.kernel.bounder.Bound(n.boundsOfParam, func(result int, bounds hlo.Bounds) {
		if check := result - len(n.outputs); check >= 0 {
			n.mayFail[check] = !bounds.IsZero()
		} else {
			kept := bounds
			n.outputs[result].bounds = &kept
		}
	})
}

func (n *node) boundsOfParam(param int) hlo.Bounds {
	operands, dtype := 0, n.kernel.Params[param].DType
	for _, role := range n.kernel.Roles[:param] {
		if role == Operand {
			operands++
		}
	}
	switch role := n.kernel.Roles[param]; {
	case role == Operand && n.operands[operands].bounds != nil:
		return *n.operands[operands].bounds
	case role == Number && dtype.IsInteger():
		return hlo.BoundsOfBits(dtype, n.numbers[param-operands])
	}
	return hlo.NoBounds(dtype)
}
