package onednn

// #include <stdlib.h>
// #include <onednn.h>
import "C"

import (
	"slices"
	"unsafe"

	"torchtpu-go/internal/hlo"
)

// Routine is one of LAPACK's or BLAS's, for any dtype.
type Routine int

const (
	Potrf Routine = C.LAPACK_CHOLESKY
	Getrf Routine = C.LAPACK_LU
	Trsm  Routine = C.LAPACK_TRIANGULAR
	Geqrf Routine = C.LAPACK_QR
	Orgqr Routine = C.LAPACK_BASIS
	Syevd Routine = C.LAPACK_EIGH
	Gesdd Routine = C.LAPACK_SVD
)

// OpenLAPACK reports whether the library at a path has all of the routines, or links to one that does.
func OpenLAPACK(path string) bool {
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	loaded.Lock()
	defer loaded.Unlock()
	return path != "" && C.onednn_open_lapack(name) != 0
}

// Factorisation is a call of a routine for each matrix of a batch.
type Factorisation struct {
	Routine Routine
	// Letters holds up to two of the routine's options.
	Letters string
	// Sizes holds LAPACK's m, n and k, as Int32 scalars. They are the true sizes of matrices that may be padded.
	Sizes [3]hlo.Value
	// The batch is divided among Tiles threads. The library may use ThreadsInEach for one matrix.
	Tiles, ThreadsInEach int
}

// Call builds the custom call. The first operand holds matrices. Any other array has their batch, and then at most two dimensions.
func (f Factorisation) Call(results []hlo.Type, operands ...hlo.Value) []hlo.Value {
	rank, letters := operands[0].Rank(), f.Letters+"  "
	swapped := append(hlo.Range(0, rank-2), rank-1, rank-2)
	inColumns := func(dims []int) []int {
		rest := slices.Concat(dims[rank-2:], []int{1, 1})
		return []int{hlo.Product(dims[:rank-2]), rest[1], rest[0]}
	}
	var arguments []hlo.Value
	for _, x := range operands {
		dims := inColumns(x.Dims())
		if x.Rank() == rank {
			x = x.Transpose(swapped...)
		}
		arguments = append(arguments, x.Reshape(dims...))
	}
	var types []hlo.Type
	for _, t := range results {
		types = append(types, hlo.Type{DType: t.DType, Dims: inColumns(t.Dims)})
	}
	attributes := hlo.Attributes{
		hlo.IntsAttribute("operation", []int{C.ONEDNN_LAPACK}), hlo.IntsAttribute("routine", []int{int(f.Routine), int(letters[0]), int(letters[1])}),
		hlo.IntsAttribute("threads", []int{f.Tiles, f.ThreadsInEach}),
	}
	values := operands[0].Builder().CustomCall(handlerName, attributes, types, append(arguments, hlo.Stack(0, f.Sizes[:]...))...)
	for i, t := range results {
		if len(t.Dims) == rank {
			values[i] = values[i].Reshape(hlo.Pick(t.Dims, swapped)...).Transpose(swapped...)
		}
		values[i] = values[i].Reshape(t.Dims...)
	}
	return values
}
