package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

// randomBits returns two Uint32 arrays of random bits. Each element hashes its own logical position,
// so neither padding nor layout changes a draw.
func randomBits(key hlo.Value, dims []int) (first, second hlo.Value) {
	positions := key.Builder().Positions(positionType(dims), dims)
	if positions.DType() == hlo.Uint32 {
		return threefry(key, positions.Full(0), positions)
	}
	return threefry(key, positions.ShiftRight(32).Convert(hlo.Uint32), positions.Convert(hlo.Uint32))
}

// positionType returns a dtype that can number the elements of an array.
func positionType(dims []int) hlo.DType {
	if hlo.Product(dims) <= math.MaxUint32 {
		return hlo.Uint32
	}
	return hlo.Uint64
}

// threefry is Threefry-2x32 with 20 rounds (Salmon and others, 2011). It needs only 32-bit adds,
// shifts and xors, which a TPU has.
func threefry(key, x, y hlo.Value) (hlo.Value, hlo.Value) {
	const parity = 0x1BD11BDA
	rotations := [8]int{13, 15, 26, 6, 17, 29, 16, 24}
	keys := [3]hlo.Value{key.At(0, 0), key.At(0, 1)}
	keys[2] = keys[0].Xor(keys[1]).Xor(parity)
	x, y = x.Add(keys[0]), y.Add(keys[1])
	for round := range 20 {
		turn := rotations[round%8]
		x = x.Add(y)
		y = y.ShiftLeft(turn).Or(y.ShiftRight(32 - turn)).Xor(x)
		if round%4 == 3 {
			injection := round/4 + 1
			x, y = x.Add(keys[injection%3]), y.Add(keys[(injection+1)%3].Add(injection))
		}
	}
	return x, y
}

// subkey derives a key for each value of a Uint32 scalar. No array's draws use the same counters.
func subkey(key, index hlo.Value) hlo.Value {
	first, second := threefry(key, index.Const(math.MaxUint32), index)
	return hlo.Stack(0, first, second)
}

// randomWords returns Uint64 random bits.
func randomWords(key hlo.Value, dims []int) hlo.Value {
	high, low := randomBits(key, dims)
	return high.Convert(hlo.Uint64).ShiftLeft(32).Or(low.Convert(hlo.Uint64))
}

// unitInterval returns draws from [0, 1) that dtype holds exactly, in the dtype that it computes in.
func unitInterval(key hlo.Value, dtype hlo.DType, dims []int) hlo.Value {
	if dtype == hlo.Float64 {
		return fractionOf(randomWords(key, dims), dtype)
	}
	bits, _ := randomBits(key, dims)
	return fractionOf(bits, dtype)
}

func fractionOf(bits hlo.Value, dtype hlo.DType) hlo.Value {
	precision := dtype.SignificandBits()
	if precision == 0 || dtype.IsFloat8() {
		aten.Reject("it cannot draw %v", dtype)
	}
	return bits.ShiftRight(8*bits.DType().Size() - precision).Convert(aten.OpMathType(dtype)).Mul(math.Ldexp(1, -precision))
}

// unitPair returns two independent arrays of draws from [0, 1), in Float32 or Float64.
func unitPair(key hlo.Value, dtype hlo.DType, dims []int) (u, v hlo.Value) {
	if dtype == hlo.Float64 {
		both := unitInterval(key, dtype, append([]int{2}, dims...))
		return both.At(0, 0), both.At(0, 1)
	}
	first, second := randomBits(key, dims)
	return fractionOf(first, dtype), fractionOf(second, dtype)
}

// standardNormal draws by the Box-Muller transform, in Float32 or Float64.
func standardNormal(key hlo.Value, dtype hlo.DType, dims []int) hlo.Value {
	u, v := unitPair(key, dtype, dims)
	return u.Neg().Log1p().Mul(-2).Sqrt().Mul(v.Mul(2 * math.Pi).Cos())
}
