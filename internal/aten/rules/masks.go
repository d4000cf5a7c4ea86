package rules

import "torchtpu-go/internal/hlo"

// Dropout draws once for each activation and each score of an attention, where Threefry's hundred and more operations
// would cost a TPU several times the matmuls beside them. A mask needs only a hash whose bits look independent, so it gets
// Wellons's triple32, with the two words of the key mixed in on the way.

// keptAt is true, at each position of an array, but for the given probability.
func keptAt(key, positions, probability hlo.Value) hlo.Value {
	first, second := key.At(0, 0), key.At(0, 1)
	if positions.DType() == hlo.Uint64 {
		second = second.Add(positions.ShiftRight(32).Convert(hlo.Uint32).Mul(0x9e3779b9))
	}
	stirred := func(x hlo.Value, shift, factor int) hlo.Value { return x.Xor(x.ShiftRight(shift)).Mul(factor) }
	x := stirred(positions.Convert(hlo.Uint32).Xor(first), 17, 0xed5ad4bb)
	x = stirred(stirred(x.Add(second), 11, 0xac4c1b51), 15, 0x31848bab)
	return fractionOf(x, hlo.Float32).Ge(probability)
}

// keptIn is keptAt for a whole array. Neither padding nor layout changes an element's position.
func keptIn(key hlo.Value, dims []int, probability hlo.Value) hlo.Value {
	return keptAt(key, key.Builder().Positions(positionType(dims), dims), probability)
}
