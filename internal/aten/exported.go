package aten

import (
	"fmt"
	"regexp"
	"sync"

	"torchtpu-go/internal/dtype"
	"torchtpu-go/internal/hlo"
)

// Exported is a function that JAX has exported for one signature.
type Exported struct {
	// Module is for the running backend. ForTPU is empty if JAX could not export the function for one.
	Module string `json:"module"`
	ForTPU string `json:"for_tpu"`
	// These describe its results, with the names that StableHLO has for dtypes.
	DTypes []string `json:"dtypes"`
	Sizes  [][]int  `json:"sizes"`
	// Donated lists the operands whose memory a result may take.
	Donated []int `json:"donated"`
}

// exports holds the functions that Python may still call. No number is used twice, so a number in a signature always
// stands for the same function.
var exports = struct {
	sync.Mutex
	byNumber map[int]Exported
}{byNumber: map[int]Exported{}}

// A TPU's compiler knows every custom call that JAX makes for it. Off a TPU, most go to LAPACK or cuSOLVER by way of jaxlib.
var (
	customCall   = regexp.MustCompile(`stablehlo\.custom_call @"?([\w.$-]+)`)
	compiledAway = regexp.MustCompile(`^(mhlo\.\w+|ApproxTopK|Sharding|LayoutConstraint|annotate_device_placement|Qr|ProductOfElementaryHouseholderReflectors)$`)
)

// AddExported lets the op torchtpu::exported call a function by a number.
func AddExported(number int, e Exported) error {
	for _, name := range e.DTypes {
		if dtype.FromName(name) == hlo.Invalid {
			return fmt.Errorf("a JAX function cannot return %s to PyTorch on tpu", name)
		}
	}
	for _, call := range customCall.FindAllStringSubmatch(e.Module, -1) {
		if e.Module != e.ForTPU && !compiledAway.MatchString(call[1]) {
			return fmt.Errorf("a JAX function on tpu cannot call %s, whose code only jaxlib has. For linear algebra, use torch.linalg", call[1])
		}
	}
	exports.Lock()
	defer exports.Unlock()
	exports.byNumber[number] = e
	return nil
}

// DropExported frees the function with a number, if there is one.
func DropExported(number int) {
	exports.Lock()
	defer exports.Unlock()
	delete(exports.byNumber, number)
}

// CallExported builds a call of the function with a number.
func (c *Call) CallExported(number int, operands []hlo.Value) []hlo.Value {
	exports.Lock()
	e, isKnown := exports.byNumber[number]
	exports.Unlock()
	if !isKnown {
		panic(fmt.Sprintf("no JAX function has the number %d", number))
	}
	results := make([]hlo.Type, len(e.DTypes))
	for i, name := range e.DTypes {
		results[i] = hlo.Type{DType: dtype.FromName(name), Dims: e.Sizes[i]}
	}
	// As in JAX, a donated operand goes to the first result of its type that has none.
	donors := hlo.Repeat(-1, len(results))
	for _, operand := range e.Donated {
		for i, t := range results {
			if donors[i] < 0 && t.Equal(operands[operand].Type()) {
				donors[i] = operand
				break
			}
		}
	}
	return c.Exported(e.Module, e.ForTPU, results, donors, operands...)
}
