package hlo_test

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

const length = 8

func int64Bytes(values ...int64) (data []byte) {
	for _, value := range values {
		data = binary.LittleEndian.AppendUint64(data, uint64(value))
	}
	return data
}

// boundsOfResults leaves out the results of which nothing is known.
func boundsOfResults(f *hlo.Func, args ...[]byte) map[int]hlo.Bounds {
	found := map[int]hlo.Bounds{}
	f.Bounder(func(int, hlo.Type) bool { return true }).Bound(
		func(param int) hlo.Bounds { return hlo.BoundsOf(hlo.Int64, args[param]) },
		func(result int, bounds hlo.Bounds) { found[result] = bounds },
	)
	return found
}

// randomStep computes a vector from earlier ones, in any integer dtype.
func randomStep(random *rand.Rand, earlier []hlo.Value) hlo.Value {
	dtypes := []hlo.DType{hlo.Int64, hlo.Int64, hlo.Int64, hlo.Int32, hlo.Int8, hlo.Uint8, hlo.Uint32, hlo.Uint64}
	dtype := dtypes[random.IntN(len(dtypes))]
	pick := func() hlo.Value { return earlier[random.IntN(len(earlier))].Convert(dtype) }
	x, y := pick(), pick()
	if random.IntN(2) == 0 {
		y = x.Full([]int{-100, -1, 0, 1, 3, 50, 200}[random.IntN(7)])
	}
	index, start := pick().Convert(hlo.Int32), x.Builder().Int(hlo.Int32, 2)
	steps := []func() hlo.Value{
		func() hlo.Value { return x.Add(y) },
		func() hlo.Value { return x.Sub(y) },
		func() hlo.Value { return x.Mul(y) },
		func() hlo.Value { return x.Div(y) },
		func() hlo.Value { return x.Rem(y) },
		func() hlo.Value { return x.Max(y).Min(pick()) },
		func() hlo.Value { return x.Neg() },
		func() hlo.Value { return x.Not().And(y).Or(pick()) },
		func() hlo.Value { return x.Convert(hlo.Uint64).Bitcast(hlo.Int64) },
		func() hlo.Value { return x.Eq(y) },
		func() hlo.Value { return x.Ne(y).And(x.Lt(0).Or(x.Ge(pick()))) },
		func() hlo.Value { return x.Le(y).Not().Add(x.Gt(0)) },
		func() hlo.Value { return x.Lt(0).Select(x.Add(y), x) },
		func() hlo.Value { return x.Gt(y).Select(pick(), y) },
		func() hlo.Value { return x.Reverse(0).Lt(0).Select(0, x) },
		func() hlo.Value { return x.Iota(0).Convert(dtype).Sub(x.Size(0).Convert(dtype)) },
		func() hlo.Value { return hlo.Concat(0, x.Narrow(0, 1, 3), y.Narrow(0, 0, 5)) },
		func() hlo.Value { return x.Pad(-100, []int{-1}, []int{1}, nil) },
		func() hlo.Value { return x.UpdateAlong(0, y.DynamicNarrow(0, start, 3), start) },
		func() hlo.Value { return x.Gather([]int{0}, index) },
		func() hlo.Value { return x.Scatter([]int{0}, []hlo.Value{index}, y, hlo.Replace) },
		func() hlo.Value { return x.Scatter([]int{0}, []hlo.Value{index}, y, hlo.Value.Add) },
		func() hlo.Value { return x.CumSum(0) },
		func() hlo.Value { return x.Full(x.Sum(0)) },
		func() hlo.Value { return x.Full(x.Amax(0)).Sub(y.Amin(0)) },
		func() hlo.Value { return x.Full(x.Narrow(0, 0, 0).Amax(0)) },
		func() hlo.Value { return x.Lt(y).All(0).Or(x.Eq(y).Any(0)).BroadcastTo(x.Dims()) },
	}
	return steps[random.IntN(len(steps))]()
}

func randomIntegers(random *rand.Rand) []byte {
	ends := []int64{math.MinInt64, -1 << 31, -100, -3, -1, 0, 0, 1, 2, 7, 49, 50, 127, 1 << 31, math.MaxInt64}
	choices, values := make([]int64, 1+random.IntN(3)), make([]int64, length)
	for i := range choices {
		choices[i] = ends[random.IntN(len(ends))]
	}
	for i := range values {
		values[i] = choices[random.IntN(len(choices))]
	}
	return int64Bytes(values...)
}

func TestEveryElementThatXLAComputesIsWithinItsBounds(t *testing.T) {
	exclusive, all := 0, 0
	for seed := range uint64(6) {
		random, b := rand.New(rand.NewPCG(seed, 0)), &hlo.Builder{}
		vector := hlo.Type{DType: hlo.Int64, Dims: []int{length}}
		values := []hlo.Value{b.Parameter(vector), b.Parameter(vector)}
		for range 25 {
			// Most steps start from the first few values, since little is known after a long chain.
			values = append(values, randomStep(random, values[:1+random.IntN(len(values))]))
		}
		var asFloats []hlo.Value
		for _, x := range values {
			asFloats = append(asFloats, x.Convert(hlo.Int64).Bitcast(hlo.Float32))
		}
		f, run := b.Finish(values...), bt.Compile(t, b.Finish(asFloats...))
		for range 200 {
			args := [][]byte{randomIntegers(random), randomIntegers(random)}
			results := run(args...)
			for i, bounds := range boundsOfResults(f, args...) {
				for data := bt.Bytes(results[i].Values); len(data) > 0; data = data[8:] {
					if element := int64(binary.LittleEndian.Uint64(data)); !bounds.Holds(element) {
						t.Fatalf("seed %d: value %d holds %d, outside %v", seed, i, element, bounds)
					}
				}
				if all++; bounds != hlo.NoBounds(values[i].DType()) {
					exclusive++
				}
			}
		}
	}
	if exclusive < all/2 {
		t.Errorf("only %d of %d bounds exclude anything", exclusive, all)
	}
}

func TestIgnoredLabelsDoNotBlurTheOthers(t *testing.T) {
	var b hlo.Builder
	tokens := b.Parameter(hlo.Type{DType: hlo.Int64, Dims: []int{3}})
	labels := tokens.Eq(1).Select(-100, tokens).Pad(-100, []int{-1}, []int{1}, nil)
	f := b.Finish(labels.Ne(-100).And(labels.Lt(0).Or(labels.Ge(50))).Any(0))
	for last, passes := range map[int64]bool{49: true, -100: true, 50: false, -1: false, -101: false} {
		if got := boundsOfResults(f, int64Bytes(0, 1, last))[0].IsZero(); got != passes {
			t.Errorf("with the token %d, the check is known to pass: %v", last, got)
		}
	}
}
