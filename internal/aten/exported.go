package aten

import (
	"fmt"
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
}

// exports holds the functions that Python may still call. No number is used twice, so a number in a signature always
// stands for the same function.
var exports = struct {
	sync.Mutex
	byNumber map[int]Exported
}{byNumber: map[int]Exported{}}

// AddExported lets the op torchtpu::exported call a function by a number.
func AddExported(number int, e Exported) error {
	for _, name := range e.DTypes {
		if dtype.FromName(name) == hlo.Invalid {
			return fmt.Errorf("a JAX function cannot return %s to PyTorch on tpu", name)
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
	return c.Exported(e.Module, e.ForTPU, results, operands...)
}
