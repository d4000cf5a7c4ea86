package outcome

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tape"
)

// To learn whether a check has failed takes a read from the device. But the host has seen every index that was
// uploaded, and can follow their bounds through slices, shifts and masks. So most checks are known to pass
// before they are launched, and their flags need never be read.

// bound gives a node's outputs their bounds, and says of each check whether it may fail.
func bound(n *tape.Node) {
	if count := len(n.Kernel.Checks); count > 0 {
		n.MayFail = slices.Repeat([]bool{true}, count)
	}
	if n.Kernel.Bounder == nil {
		return
	}
	n.Kernel.Bounder.Bound(func(param int) hlo.Bounds { return boundsOfParam(n, param) }, func(result int, bounds hlo.Bounds) {
		if check := result - len(n.Outputs); check >= 0 {
			n.MayFail[check] = !bounds.IsZero()
		} else {
			kept := bounds
			n.Outputs[result].Bounds = &kept
		}
	})
}

func boundsOfParam(n *tape.Node, param int) hlo.Bounds {
	operands, dtype := 0, n.Kernel.Params[param].DType
	for _, role := range n.Kernel.Roles[:param] {
		if role == kernel.Operand {
			operands++
		}
	}
	switch role := n.Kernel.Roles[param]; {
	case role == kernel.Operand && n.Operands[operands].Bounds != nil:
		return *n.Operands[operands].Bounds
	case role == kernel.Number && dtype.IsInteger():
		return hlo.BoundsOfBits(dtype, n.Numbers[param-operands])
	}
	return hlo.NoBounds(dtype)
}
