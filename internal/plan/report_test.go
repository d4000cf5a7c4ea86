package plan

import (
	"errors"
	"slices"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

const gibibyte = 1 << 30

var script = Script{Command: "train.py", Ranks: 1, Lines: []string{"", "train.py:1", "train.py:2", "train.py:3"}}

// onV5e returns a run on a v5e, to which a test adds launches with costs of its own choice.
func onV5e(t *testing.T) weighing {
	slice, err := tpus.Parse("v5e-1")
	if err != nil {
		t.Fatal(err)
	}
	return weighing{NewRun(), script, slice, map[*collected]weighed{}, map[*collected][]tpu.Finding{}, nil}
}

func (w weighing) add(c weighed, names string, sites ...int32) *collected {
	w.Add(launchOf(names, sites...))
	p := w.launches[len(w.launches)-1].collected
	w.costs[p] = c
	return p
}

func (w weighing) endStep() { w.NoteRoles(TensorRoles{}, true) }

func taking(seconds cost.Seconds) weighed {
	return weighed{Program: cost.Program{Seconds: seconds, Shares: []cost.Share{{Origin: "0/aten::mm", Seconds: seconds}}}, cycles: int(seconds.Compute)}
}

func needing(temporaries cost.Bytes) weighed {
	return weighed{Program: cost.Program{Temporaries: temporaries}}
}

func requireEqual[T comparable](t *testing.T, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestTheCostliestProgramsAndLinesAreThoseOfTheLastWholeStep(t *testing.T) {
	w := onV5e(t)
	w.add(taking(cost.Seconds{Compute: 9000}), "normal")
	w.endStep()
	w.add(taking(cost.Seconds{Compute: 25}), "sin", 1)
	for _, first := range []int32{2, 3, 3} {
		w.add(taking(cost.Seconds{Compute: 25}), "mm add relu mul div", first, 2, 3, 1, 0)
	}
	w.endStep()
	w.add(taking(cost.Seconds{Compute: 9000}), "argmax")

	report := w.report(byModel, 0, nil)
	if report.StepCycles != 100 || report.LaunchedCycles != 18100 || len(report.Timeline) != 4 {
		t.Errorf("got %+v", report)
	}
	requireEqual(t, report.Costliest,
		Finding{"mm, add, relu and 2 more", "train.py:3, train.py:1", 3, 0.75, 0},
		Finding{"sin", "train.py:1", 1, 0.25, 0})
	requireEqual(t, report.SlowestLines,
		Finding{"mm", "train.py:3", 2, 0.5, 0}, Finding{"mm", "train.py:1", 1, 0.25, 0}, Finding{"mm", "train.py:2", 1, 0.25, 0})
}

func TestTheHostWorksMeanwhileAndTheGreatestKindBoundsTheStep(t *testing.T) {
	for _, c := range []struct {
		seconds cost.Seconds
		host    []float64
		bound   string
		step    float64
	}{
		{cost.Seconds{Compute: 3, Memory: 2, Links: 1}, []float64{90, 7, 5}, "compute", 6},
		{cost.Seconds{Compute: 1, Memory: 3, Links: 2}, []float64{90}, "memory", 6},
		{cost.Seconds{Compute: 2, Memory: 1, Links: 3}, nil, "links", 6},
		{cost.Seconds{Compute: 3, Memory: 2, Links: 1}, []float64{1, 9, 12}, "host", 9},
	} {
		w := onV5e(t)
		w.HostSeconds = c.host
		w.add(taking(c.seconds), "mm")
		got := w.report(byModel, 36, nil).StepTime
		if got.BoundBy != c.bound || got.StepSeconds != c.step || got.Dollars != 10*c.step || got.StepRange[0] >= c.step || got.StepRange[1] <= c.step {
			t.Errorf("%+v gave %+v", c, got)
		}
	}
}

func TestOnlyAProgramThatIsNewInASettledLoopIsARecompile(t *testing.T) {
	w := onV5e(t)
	for _, names := range []string{"a", "b", "mm sin", "mm cos", "mm cos"} {
		w.add(weighed{}, names, 1, 2)
		w.endStep()
	}
	w.add(weighed{}, "evaluation", 3)
	requireEqual(t, w.report(byModel, 0, nil).Recompiles,
		Finding{What: "it runs aten::cos where a known program runs aten::sin", Where: "train.py:2", Count: 1})
}

func TestAProgramThatDoesNotCompileIsBlamedOnItsLines(t *testing.T) {
	w := onV5e(t)
	w.add(weighed{}, "sin", 1)
	w.add(weighed{}, "fft", 2)
	w.add(weighed{err: errors.New("unimplemented")}, "fft", 2)
	report := w.report(byLibtpu, 0, nil)
	requireEqual(t, report.Failures, Finding{What: "unimplemented", Where: "train.py:2", Count: 2})
	if report.Compiles || !report.Fits {
		t.Errorf("got %+v", report)
	}
}

func TestTheCheckersRefusalsAreFailuresUnlessACompilerHasSeenTheProgram(t *testing.T) {
	w := onV5e(t)
	w.findings[w.add(weighed{}, "sin fft", 1, 2)] = []tpu.Finding{{Origin: "1/aten::fft", What: "refused", IsRefusal: true}, {Origin: "0/aten::sin", What: "slow"}}
	refused, slow := Finding{What: "aten::fft: refused", Where: "train.py:2", Count: 1}, Finding{What: "aten::sin: slow", Where: "train.py:1", Count: 1}
	modelled, compiled := w.report(byModel, 0, nil), w.report(byLibtpu, 0, nil)
	requireEqual(t, modelled.Failures, refused)
	requireEqual(t, modelled.Warnings, slow)
	requireEqual(t, compiled.Warnings, refused, slow)
	if modelled.Compiles || !compiled.Compiles {
		t.Error("the wrong one compiles")
	}
}

func TestMemoryIsTiledAndSplitByWhatItHoldsAtEachLaunch(t *testing.T) {
	w := onV5e(t)
	backend, err := stream.Start(bt.Host(t))
	bt.Must(t, err)
	r := backend.Streams[0]
	r.Device, backend.Observe = r.Dry, func(l *outcome.Launch, _ device.Submitted) { w.Add(l) }
	w.Watch(r.On())
	// This takes one tile of 4,096 bytes.
	matrix := hlo.Type{DType: hlo.Float32, Dims: []int{5, 100}}
	op := func(site int, old *tape.Value, operands ...*tape.Value) *tape.Value {
		b := kernel.Builder{Label: kernel.Label{Name: script.Lines[site]}}
		sum := b.Zeros(matrix.DType, matrix.Dims...)
		for range operands {
			sum = sum.Add(b.Input(kernel.Operand, matrix))
		}
		r.Caller.Site = site
		result := &r.Record(b.Kernel(sum), operands, nil)[0]
		r.Replace(old, result)
		r.Flush()
		return result
	}
	weight := r.Adopt(&tape.Cell{Type: matrix}, tape.Stamp{})
	weight.Retain()
	activation := op(1, nil, weight)
	grad := op(2, nil, activation)
	activation.Release()
	weight = op(3, weight, weight, grad)
	w.NoteRoles(TensorRoles{Parameters: []*tape.Cell{weight.Cell}, Gradients: []*tape.Cell{grad.Cell}}, true)
	w.costs[w.programs[1]] = needing(cost.Bytes{Low: 10, Likely: 20, High: 30})

	report := w.report(byModel, 0, nil)
	peak := Split{Parameters: 4096, Gradients: 4096, Rest: 4096 + 20}
	requireEqual(t, report.Timeline, Split{Parameters: 4096, Rest: 4096}, peak, Split{Parameters: 4096, Gradients: 4096})
	if report.PeakRange != [2]int{3*4096 + 10, 3*4096 + 30} || report.PeakBytes != peak.Total() || report.AtPeak != peak {
		t.Errorf("the peak is %v bytes, split as %+v", report.PeakRange, report.AtPeak)
	}
	if got := report.LargestLines[2]; len(report.LargestLines) != 3 || got.Where != "train.py:2" || got.What != "gradients" || got.Bytes != 4096 {
		t.Errorf("got %+v", report.LargestLines)
	}
}

func TestARunFitsOnlyIfItsUpperEstimateDoesAndIsElseToldWhereItWould(t *testing.T) {
	limit := onV5e(t).slice.Memory
	for _, test := range []struct {
		bytes, ranks int
		fits         bool
		wouldFit     []string
	}{
		{limit, 1, true, nil},
		{limit + 1, 1, false, []string{"v4-8", "v6e-1", "tpu7x-8", "v5p-8", "tpu8i-8", "tpu8t-1"}},
		{40 * gibibyte, 8, false, []string{"tpu7x-8", "v5p-16", "tpu8i-8", "tpu8t-8"}},
		{300 * gibibyte, 1, false, nil},
	} {
		w := onV5e(t)
		w.Ranks = test.ranks
		w.add(needing(cost.Bytes{Likely: gibibyte, High: test.bytes}), "mm")
		if report := w.report(byModel, 0, nil); report.Fits != test.fits || !slices.Equal(report.WouldFit, test.wouldFit) {
			t.Errorf("%+v gave %v and %v", test, report.Fits, report.WouldFit)
		}
	}
}

func TestAProgramThatTheCompilerFindsTooLargeDoesNotFit(t *testing.T) {
	w := onV5e(t)
	w.add(weighed{isTooLarge: true}, "mm")
	if w.report(byLibtpu, 0, nil).Fits {
		t.Error("it fits")
	}
}

func TestReadsAndFallbacksAreReportedWithTheirLines(t *testing.T) {
	report := onV5e(t).report(byModel, 0, []explain.Event{
		{Kind: explain.Read, Site: 1, Cause: "item", Count: 4},
		{Kind: explain.Compile, Site: 2, Cause: "first run", Count: 1},
		{Kind: explain.Fallback, Site: 3, Cause: "aten::x", Count: 2},
	})
	requireEqual(t, report.HostReads, Finding{What: "item", Where: "train.py:1", Count: 4})
	requireEqual(t, report.Fallbacks, Finding{What: "aten::x", Where: "train.py:3", Count: 2})
	if report.TPU != "v5e-1" || report.Command != "train.py" || report.Passes() {
		t.Errorf("got %+v", report)
	}
}

func TestADistributedRunAnswersOnlyForSlicesOfItsSize(t *testing.T) {
	request, err := NewRequest(host.Host{}, "v5e-8, v6e-4,v5p-16,V5LITEPOD-8,", nil, "")
	if err != nil {
		t.Fatal(err)
	}
	for isDistributed, want := range map[bool][]string{true: {"v5e-8", "v5p-16"}, false: {"v5e-8", "v6e-4", "v5p-16"}} {
		reports, err := NewRun().Reports(host.Host{}, request, Script{Ranks: 8, IsDistributed: isDistributed}, nil, &Progress{})
		var got []string
		for _, report := range reports {
			got = append(got, report.TPU)
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("got %v and %v", got, err)
		}
	}
}

func TestALowerPrecisionSavesNoMoreOfAStepThanTheHostLeaves(t *testing.T) {
	w, c := onV5e(t), taking(cost.Seconds{Compute: 8})
	c.sharesSaved = map[lowering]float64{{false, hlo.Highest, hlo.High}: 0.25, {false, hlo.Highest, hlo.Default}: 0.5}
	w.HostSeconds = []float64{9, 5}
	w.add(c, "mm", 1)
	requireEqual(t, w.report(byModel, 0, nil).LowerPrecisions,
		Saving{`torch.set_float32_matmul_precision("high")`, 2, 0.25, 6}, Saving{`torch.set_float32_matmul_precision("medium")`, 4, 0.5, 5})
}
