package hlo

// NibbleMatMulName names the composite that multiplies by weights of four bits.
const NibbleMatMulName = "nibble_matmul"

// NibbleMatMul multiplies x by the transpose of a matrix of weights. Each byte of the Int32 words holds two neighbours of
// a row, the first in its high half. The Float32 table is [groups, rows, 2], with a scale and a zero for each group of a row, and
// a level stands for (level - 8) * scale + zero. The result has the dtype of a matmul's.
func (x Value) NibbleMatMul(words, table Value) Value {
	require(x.Rank() == 2 && words.Rank() == 2 && table.Rank() == 3 && x.Dim(1) == 8*words.Dim(1) && table.Dim(1) == words.Dim(0),
		"%v cannot be multiplied by the weights in %v and %v", x.Type(), words.Type(), table.Type())
	return Composite(NibbleMatMulName, nil, []Value{x, words, table}, func(params []Value) []Value {
		// A TPU shuffles lanes slowly, so the weights are never put in order. Each of a word's eight places gives a matrix, by a
		// shift that fuses into the matmul, and it is x that is sorted to match.
		x, words, table := params[0], params[1], params[2]
		rows, count, groups := words.Dim(0), words.Dim(1), table.Dim(0)
		shifts := x.b.Iota(Int32, []int{8, 1, 1}, 0).Mul(4).Xor(4)
		levels := words.ShiftRight(shifts).And(15).Convert(Float32)
		column := func(i int) Value {
			return table.At(2, i).Transpose(1, 0).Unsqueeze(2).BroadcastTo([]int{rows, groups, count / groups}).Reshape(rows, count)
		}
		weights := levels.Sub(8).Mul(column(0)).Add(column(1)).Convert(x.DType())
		return []Value{x.Reshape(x.Dim(0), count, 8).Dot(weights, Contraction{Left: []int{2, 1}, Right: []int{0, 2}})}
	})[0]
}
