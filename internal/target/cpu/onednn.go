package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/strided"
)

// Waking a thread takes some tens of microseconds, so each must have at least this many products to do.
const minProductsPerThread = 1 << 20

// Fetching an element from memory takes about as long as this many products.
const productsPerElement = 12

// loadOneDNN is the target's LoadLibrary.
func loadOneDNN(t target.Target, machine target.Machine) (target.Target, error) {
	if machine.OneDNN == "" {
		return t, nil
	}
	library, err := onednn.Load(machine.OneDNN, machine.Plugin)
	if err != nil {
		return t, err
	}
	if onednn.OpenLAPACK(machine.LAPACK) {
		t.Kernels = t.Kernels.With(lapackKernels{max(machine.Threads, 1)}.table())
	}
	return withOneDNN(t, library, max(machine.Threads, 1)), nil
}

// withOneDNN returns the target with its matmuls and convolutions in the library, divided among at most
// the given number of threads. What the library does not take keeps the kernel that it had.
func withOneDNN(t target.Target, library onednn.Library, threads int) target.Target {
	k := libraryKernels{library, threads}
	t.Kernels = t.Kernels.With(target.Kernels{
		hlo.MatMulName: forFloat32(k.matMul), hlo.ConvolutionName: forFloat32(k.convolution),
		hlo.GroupedMatMulName: k.grouped, hlo.GroupedSumsName: k.grouped, hlo.NibbleMatMulName: k.nibbleWeights,
		hlo.PagedAttentionName: k.paged,
	})
	return t.WithPassAfterInlining(target.Rewriting("sum in the handler", k.sum)).WithPassAfterInlining(target.Rewriting("overwrite rows in the handler", overwriteRows))
}

// forFloat32 offers a kernel only the composites whose result is float32, since the library gives no other.
func forFloat32(kernel func(in hlo.Instr, x, y hlo.Value) hlo.Value) hlo.Rewrite {
	return func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
		if in.Results()[0].DType == hlo.Float32 {
			if result := kernel(in, operands[0], operands[1]); result.Exists() {
				return []hlo.Value{result}
			}
		}
		return nil
	}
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
func (k libraryKernels) call(task onednn.Task, left, right strided.View, dims []int) hlo.Value {
	x, y := left.Buffer, right.Buffer
	if !k.takes(x.DType()) {
		x, y = x.Convert(hlo.Float32), y.Convert(hlo.Float32)
	}
	return task.Call(dims, x, y)
}

// threadsFor returns how many threads are worth waking.
func (k libraryKernels) threadsFor(products int, operands ...strided.View) int {
	elements := 0
	for _, s := range operands {
		elements += s.Buffer.Type().Elements()
	}
	return min(max((products+productsPerElement*elements)/minProductsPerThread, 1), k.threads)
}

// division cuts a length into equal tiles, of which only the last may be shorter.
type division struct{ tiles, size, lastSize int }

// divide makes at most the wanted number of tiles, and makes their size a multiple of unit.
func divide(length, wanted, unit int) division {
	size := min(target.CeilDiv(length, wanted*unit)*unit, length)
	tiles := target.CeilDiv(length, size)
	return division{tiles, size, length - (tiles-1)*size}
}

// whole stands for no dimension: each tile of such an operand is all of it.
const whole = -1

// tiling cuts a view along a dimension, in which each unit of the division is scale elements.
func (v division) tiling(s strided.View, dim, scale int) onednn.Tiling {
	t := onednn.Tiling{Sizes: s.Sizes, LastSizes: s.Sizes, Strides: slices.Clone(s.Strides), Steps: []int{0}}
	if dim != whole {
		t.Sizes, t.LastSizes = hlo.With(s.Sizes, dim, v.size*scale), hlo.With(s.Sizes, dim, v.lastSize*scale)
		t.Steps[0] = v.size * scale * s.Strides[dim]
	}
	return t
}
