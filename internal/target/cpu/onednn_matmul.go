package cpu

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/onednn"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/strided"
)

const (
	// The library's kernels work on this many rows or columns at a time, or on a divisor of it.
	matrixUnit = 16
	// They walk across the columns of a transposed left operand. Columns that lie a multiple of 4 KiB apart
	// share one set of the processor's cache, which halves the speed. A copy pays if it is read often enough.
	aliasingStride = 1024
	minReuses      = 32
)

func (k libraryKernels) matMul(in hlo.Instr, x, y hlo.Value) hlo.Value {
	if product := k.byteWeights(x, y, in.Contraction()); product.Exists() {
		return product
	}
	if !k.takes(x.DType()) && isMatVec(x, y, in.Contraction()) {
		// This is bound by reading the matrix, and XLA widens that as it goes.
		return hlo.Value{}
	}
	return k.product(x, y, in.Contraction())
}

// grouped leaves narrow floats to the composite's body, which widens only the matrices of groups that have rows.
func (k libraryKernels) grouped(in hlo.Instr, operands []hlo.Value) []hlo.Value {
	x, y, result := operands[0], operands[1], in.Results()[0]
	if x.DType() != hlo.Float32 || in.Attributes().Has(hlo.PaddedAttribute) {
		return nil
	}
	products := x.Type().Elements() * result.Dims[len(result.Dims)-1]
	return []hlo.Value{onednn.Grouped(in, x, y, operands[2], k.threadsFor(products, strided.Materialised(x), strided.Materialised(y)))}
}

func isMatVec(x, y hlo.Value, c hlo.Contraction) bool {
	rows, columns := c.Free(x.Rank(), y.Rank())
	return hlo.Product(hlo.Pick(x.Dims(), rows)) == 1 || hlo.Product(hlo.Pick(y.Dims(), columns)) == 1
}

// product is x.Dot(y, c) in the library.
func (k libraryKernels) product(x, y hlo.Value, c hlo.Contraction) hlo.Value {
	leftFree, rightFree := c.Free(x.Rank(), y.Rank())
	batch := hlo.Pick(x.Dims(), c.LeftBatch)
	left, right := matricesOf(x, c.LeftBatch, leftFree, c.Left), matricesOf(y, c.RightBatch, c.Right, rightFree)
	rows, summed, columns := left.Sizes[len(batch)], left.Sizes[len(batch)+1], right.Sizes[len(batch)+1]
	sizes := append(slices.Clip(batch), rows, columns)
	result := strided.View{Sizes: sizes, Strides: strided.RowMajor(sizes)}

	// Each tile reads all of one matrix, so the cut goes through the other, larger one.
	matrices := hlo.Product(batch)
	threads := k.threadsFor(matrices*rows*summed*columns, left, right)
	along, length := [...]int{0, whole, 0}, rows
	if columns > rows {
		along, length = [...]int{whole, 1, 1}, columns
	}
	v := divide(length, target.CeilDiv(threads, matrices), matrixUnit)
	tiling := func(s strided.View, dim int) onednn.Tiling {
		t := v.tiling(strided.View{Buffer: s.Buffer, Sizes: s.Sizes[len(batch):], Strides: s.Strides[len(batch):]}, dim, 1)
		t.Steps = slices.Concat(s.Strides[:len(batch)], t.Steps)
		return t
	}
	task := onednn.Task{
		Operation: onednn.MatMul, Grid: append(slices.Clip(batch), v.tiles), Threads: min(threads, matrices*v.tiles),
		Left: tiling(left, along[0]), Right: tiling(right, along[1]), Result: tiling(result, along[2]),
	}
	if task.Left.Strides[1]%aliasingStride == 0 && min(rows, columns) >= minReuses {
		task.Left.Layout = onednn.SpacedColumns
	}
	return k.call(task, left, right, slices.Concat(batch, hlo.Pick(x.Dims(), leftFree), hlo.Pick(y.Dims(), rightFree)))
}

// matricesOf views x as [batch..., rows, columns], with each matrix in row-major or column-major order.
func matricesOf(x hlo.Value, batch, rows, columns []int) strided.View {
	order, r, c := slices.Concat(batch, rows, columns), len(batch), len(batch)+1
	sizes := append(hlo.Pick(x.Dims(), batch), hlo.Product(hlo.Pick(x.Dims(), rows)), hlo.Product(hlo.Pick(x.Dims(), columns)))
	for _, candidate := range []strided.View{strided.Of(x), strided.Materialised(x)} {
		s, ok := candidate.Permuted(order).Reshaped(sizes)
		if !ok {
			continue
		}
		// The stride of a dimension of size one means nothing, but the library still judges it.
		for _, pair := range [][2]int{{r, c}, {c, r}} {
			outer, inner := pair[0], pair[1]
			if (sizes[inner] == 1 || s.Strides[inner] == 1) && (sizes[outer] == 1 || s.Strides[outer] >= sizes[inner]) {
				s.Strides[inner] = 1
				if sizes[outer] == 1 {
					s.Strides[outer] = sizes[inner]
				}
				return s
			}
		}
	}
	return strided.Materialised(x.Transpose(order...).Reshape(sizes...))
}
