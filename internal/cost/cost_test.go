package cost

import (
	"math"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/tpus"
)

func slice(t *testing.T, name string) tpus.Slice {
	s, err := tpus.Parse(name)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// costOf weighs a function of two square matrices, the first of which is donated to the first result if that can take it.
func costOf(t *testing.T, tpu string, dtype hlo.DType, side int, build func(x, y hlo.Value) []hlo.Value) Program {
	t.Helper()
	var b hlo.Builder
	square := hlo.Type{DType: dtype, Dims: []int{side, side}}
	f := b.Finish(build(b.Parameter(square), b.Parameter(square))...)
	donated := map[int]int{}
	if f.Results()[0].Equal(square) {
		donated[0] = 0
	}
	text, err := f.Inlined().Fenced().Module(donated)
	if err != nil {
		t.Fatal(err)
	}
	main, _ := stablehlo.Read(text)
	return Of(main, slice(t, tpu))
}

func requireNear(t *testing.T, what string, got, want float64) {
	t.Helper()
	if math.Abs(got-want) > 0.02*want {
		t.Errorf("%s is %g, want %g", what, got, want)
	}
}

const (
	side       = 8192
	floatBytes = 4 * side * side
	// These are the speeds that a v6e reaches.
	bytesPerSecond, flopsPerSecond = 1.64e12 * bandwidthEfficiency, 918e12 * matmulEfficiency
)

func one(x hlo.Value) []hlo.Value { return []hlo.Value{x} }

func TestAChainOfElementwiseOpsReadsAndWritesOnce(t *testing.T) {
	p := costOf(t, "v6e-1", hlo.Float32, side, func(x, y hlo.Value) []hlo.Value {
		mean := x.Mul(0.9).Add(y.Mul(0.1))
		return []hlo.Value{mean, mean.Div(y.Mul(y).Add(1))}
	})
	requireNear(t, "the time", p.Seconds.Memory, 4*floatBytes/bytesPerSecond)
	if p.Temporaries != (Bytes{}) || p.Aliased != floatBytes || p.Outputs != 2*floatBytes || p.Seconds.Compute != 0 {
		t.Errorf("got %+v", p)
	}
}

func TestAMatMulTakesItsPassesAndIsRoundedUpToTheMatrixUnit(t *testing.T) {
	const flops = 2.0 * side * side * side
	for precision, passes := range map[hlo.Precision]float64{hlo.Default: 1, hlo.High: 3, hlo.Highest: 6} {
		p := costOf(t, "v6e-1", hlo.Float32, side, func(x, y hlo.Value) []hlo.Value {
			x.Builder().Precision = precision
			return one(x.MatMul(y).Tanh())
		})
		requireNear(t, precision.String(), p.Seconds.Compute, passes*flops/flopsPerSecond)
		if p.FLOPs != flops || p.Temporaries != (Bytes{}) {
			t.Errorf("got %+v", p)
		}
	}
	shallow := costOf(t, "v6e-1", hlo.BFloat16, side, func(x, y hlo.Value) []hlo.Value {
		return one(x.Narrow(1, 0, 64).MatMul(y.Narrow(0, 0, 64)).Sum(0))
	})
	requireNear(t, "a shallow matmul", shallow.Seconds.Compute, 2*side*side*256/flopsPerSecond+cyclesToStart/1.75e9)
}

func TestOnlyWhatIsAliveTogetherCountsAsTemporaries(t *testing.T) {
	p := costOf(t, "v6e-1", hlo.BFloat16, side, func(x, y hlo.Value) []hlo.Value {
		for range 6 {
			x = x.MatMul(y).Tanh().Convert(hlo.BFloat16)
		}
		return one(x)
	})
	if want := (Bytes{floatBytes, floatBytes, 2 * floatBytes}); p.Temporaries != want {
		t.Errorf("got %+v, want two bfloat16 matrices", p.Temporaries)
	}
}

func TestSmallTemporariesStayOnTheChip(t *testing.T) {
	p := costOf(t, "v6e-1", hlo.Float32, 512, func(x, y hlo.Value) []hlo.Value { return one(x.MatMul(y).MatMul(y)) })
	if p.Temporaries.Likely != 0 || p.Temporaries.High < 4*512*512 {
		t.Errorf("got %+v", p.Temporaries)
	}
}

func TestAnUpdateInPlaceMovesOnlyWhatItChanges(t *testing.T) {
	p := costOf(t, "v6e-1", hlo.Float32, side, func(x, y hlo.Value) []hlo.Value {
		return one(x.UpdateAlong(0, y.Narrow(0, 0, side/8), y.At(0, 0).At(0, 0).Convert(hlo.Int32)))
	})
	requireNear(t, "the time", p.Seconds.Total(), 3*floatBytes/8/bytesPerSecond)
}

func TestALoopCountsEachTrip(t *testing.T) {
	const flops = 2.0 * 256 * 256 * side
	visit := func(x hlo.Value) func(hlo.Value, []hlo.Value) []hlo.Value {
		return func(i hlo.Value, sum []hlo.Value) []hlo.Value {
			rows := x.DynamicNarrow(0, i.Mul(256), 256)
			return one(sum[0].Add(rows.Dot(rows, hlo.Contraction{Left: []int{1}, Right: []int{1}})))
		}
	}
	for name, c := range map[string]struct {
		trips float64
		loop  func(x, zero hlo.Value, sum []hlo.Value) []hlo.Value
	}{
		"counted": {5, func(x, zero hlo.Value, sum []hlo.Value) []hlo.Value {
			return hlo.For(zero.Const(2), zero.Const(7), sum, visit(x))
		}},
		"a triangle": {1 + 2 + 3 + 4 + 5, func(x, zero hlo.Value, sum []hlo.Value) []hlo.Value {
			return hlo.For(zero, zero.Const(5), sum, func(i hlo.Value, sum []hlo.Value) []hlo.Value { return hlo.For(zero, i.Add(1), sum, visit(x)) })
		}},
		"rare": {0, func(x, zero hlo.Value, sum []hlo.Value) []hlo.Value {
			return hlo.Rarely(x.At(0, 0).At(0, 0).IsNaN(), sum, func(hlo.Value) []hlo.Value { return visit(x)(zero, sum) })
		}},
		"by data": {side / 256, func(x, zero hlo.Value, sum []hlo.Value) []hlo.Value {
			return hlo.For(zero, x.At(0, 0).At(0, 0).Convert(hlo.Int32), sum, visit(x))
		}},
	} {
		p := costOf(t, "v6e-1", hlo.Float32, side, func(x, _ hlo.Value) []hlo.Value {
			b := x.Builder()
			return c.loop(x, b.Int(hlo.Int32, 0), one(b.Zeros(hlo.Float32, 256, 256)))
		})
		if p.FLOPs != c.trips*flops {
			t.Errorf("%s: got %v trips, want %v", name, p.FLOPs/flops, c.trips)
		}
	}
}

func TestACollectiveTakesTheLinksOfItsSlice(t *testing.T) {
	const overOneLink = floatBytes / (100e9 * linkEfficiency)
	for _, c := range []struct {
		tpu     string
		ranks   int
		seconds float64
	}{
		{"v6e-8", 2, 2 * overOneLink / 2},
		{"v6e-8", 8, 2 * overOneLink * 7 / 8 / 2},
		{"v6e-256", 256, 2 * overOneLink / 4},
		{"v5p-128", 64, 2 * overOneLink * 63 / 64 / 6},
	} {
		p := costOf(t, c.tpu, hlo.Float32, side, func(x, _ hlo.Value) []hlo.Value {
			return one(x.AllReduce(hlo.Range(0, c.ranks), hlo.Binary(hlo.Value.Add)))
		})
		requireNear(t, c.tpu, p.Seconds.Links, c.seconds)
	}
}
