package target

import (
	"maps"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
)

// Waking a thread takes some tens of microseconds, so each must have at least this many products to do.
const minProductsPerThread = 1 << 20

// Fetching an element from memory takes about as long as this many products.
const productsPerElement = 12

// WithOneDNN returns the cpu target with its matmuls and convolutions in the library, divided among at most
// the given number of threads. What the library does not take keeps the kernel that it had.
func (t Target) WithOneDNN(library onednn.Library, threads int) Target {
	k, others := libraryKernels{library, threads}, t.Kernels
	t.Kernels = maps.Clone(others)
	for name, kernel := range map[string]func(hlo.Instr, hlo.Value, hlo.Value) hlo.Value{
		hlo.MatMulName: k.matMul, hlo.ConvolutionName: k.convolution,
	} {
		t.Kernels[name] = func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
			if in.Results()[0].DType == hlo.Float32 {
				if result := kernel(in, operands[0], operands[1]); result.Exists() {
					return []hlo.Value{result}
				}
			}
			if others[name] == nil {
				return nil
			}
			return others[name](in, operands)
		}
	}
	t.Kernels[hlo.GroupedMatMulName], t.Kernels[hlo.GroupedSumsName] = k.grouped, k.grouped
	t.Kernels[hlo.NibbleMatMulName] = k.nibbleWeights
	return t.withPassAfterInlining(Pass{"sum in the handler", func(_ Target, f *hlo.Func) *hlo.Func { return f.Rewritten(k.sum) }})
}

// libraryKernels builds the tasks for oneDNN. A kernel declines by returning the zero Value.
type libraryKernels struct {
	onednn.Library
	threads int
}

// takes reports whether the library multiplies a dtype as it is.
func (k libraryKernels) takes(dtype hlo.DType) bool {
	return dtype == hlo.Float32 || dtype == hlo.BFloat16 && k.HasBFloat16
}

// call widens the operands if it must. That changes no product, since the sums are in float32 anyway.
func (k libraryKernels) call(task onednn.Task, left, right strided, dims []int) hlo.Value {
	x, y := left.buffer, right.buffer
	if !k.takes(x.DType()) {
		x, y = x.Convert(hlo.Float32), y.Convert(hlo.Float32)
	}
	return task.Call(dims, x, y)
}

// threadsFor returns how many threads are worth waking.
func (k libraryKernels) threadsFor(products int, operands ...strided) int {
	elements := 0
	for _, s := range operands {
		elements += s.buffer.Type().Elements()
	}
	return min(max((products+productsPerElement*elements)/minProductsPerThread, 1), k.threads)
}

func ceilDiv(x, y int) int { return (x + y - 1) / y }

// division cuts a length into equal tiles, of which only the last may be shorter.
type division struct{ tiles, size, lastSize int }

// divide makes at most the wanted number of tiles, and makes their size a multiple of unit.
func divide(length, wanted, unit int) division {
	size := min(ceilDiv(length, wanted*unit)*unit, length)
	tiles := ceilDiv(length, size)
	return division{tiles, size, length - (tiles-1)*size}
}

// whole stands for no dimension: each tile of such an operand is all of it.
const whole = -1

// tiling cuts a view along a dimension, in which each unit of the division is scale elements.
func (v division) tiling(s strided, dim, scale int) onednn.Tiling {
	t := onednn.Tiling{Sizes: s.sizes, LastSizes: s.sizes, Strides: slices.Clone(s.strides), Steps: []int{0}}
	if dim != whole {
		t.Sizes, t.LastSizes = hlo.With(s.sizes, dim, v.size*scale), hlo.With(s.sizes, dim, v.lastSize*scale)
		t.Steps[0] = v.size * scale * s.strides[dim]
	}
	return t
}
