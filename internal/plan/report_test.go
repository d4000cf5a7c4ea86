package plan

import (
	"errors"
	"slices"
	"testing"

	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/tpus"
)

const gibibyte = 1 << 30

var script = Script{Command: "train.py", Ranks: 1, Lines: []string{"", "train.py:1", "train.py:2", "train.py:3"}}

func v5e(t *testing.T) tpus.Slice {
	slice, err := tpus.Parse("v5e-1")
	if err != nil {
		t.Fatal(err)
	}
	return slice
}

// add notes a launch whose program has the given cost, in place of one from libtpu.
func add(r *Run, cost Cost, names string, sites ...int32) *collected {
	r.Add(holding(0, launchOf(names, sites...)), len(r.launches))
	p := r.launches[len(r.launches)-1].collected
	p.cost = cost
	return p
}

func endStep(r *Run) { r.NoteRoles(TensorRoles{}, true) }

// reportOf weighs a run whose programs have their costs already.
func reportOf(r *Run, slice tpus.Slice, ranks int) *Report {
	report := &Report{Ranks: ranks}
	r.addMemory(report, slice)
	r.addPrograms(report, script)
	return report
}

func requireEqual[T comparable](t *testing.T, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestTheCostliestProgramsAreThoseOfTheLastWholeStep(t *testing.T) {
	r := NewRun()
	add(r, Cost{Cycles: 9000}, "normal")
	endStep(r)
	add(r, Cost{Cycles: 25}, "sin", 1)
	for range 3 {
		add(r, Cost{Cycles: 25}, "mm add relu mul div", 3, 2, 3, 1, 0)
	}
	endStep(r)
	add(r, Cost{Cycles: 9000}, "argmax")

	report := reportOf(r, v5e(t), 1)
	if report.StepCycles != 100 || report.LaunchedCycles != 18100 || len(report.Timeline) != 4 {
		t.Errorf("got %+v", report)
	}
	requireEqual(t, report.Costliest,
		Finding{"mm, add, relu and 2 more", "train.py:3, train.py:1", 3, 0.75},
		Finding{"sin", "train.py:1", 1, 0.25})
}

func TestOnlyAProgramThatIsNewInASettledLoopIsARecompile(t *testing.T) {
	r := NewRun()
	for _, names := range []string{"a", "b", "mm sin", "mm cos", "mm cos"} {
		add(r, Cost{}, names, 1, 2)
		endStep(r)
	}
	add(r, Cost{}, "evaluation", 3)
	requireEqual(t, reportOf(r, v5e(t), 1).Recompiles,
		Finding{What: "it runs aten::cos where a known program runs aten::sin", Where: "train.py:2", Count: 1})
}

func TestAProgramThatDoesNotCompileIsBlamedOnItsLines(t *testing.T) {
	r := NewRun()
	add(r, Cost{}, "sin", 1)
	add(r, Cost{}, "fft", 2)
	add(r, Cost{}, "fft", 2).err = errors.New("unimplemented")
	report := reportOf(r, v5e(t), 1)
	requireEqual(t, report.Failures, Finding{What: "unimplemented", Where: "train.py:2", Count: 2})
	if report.Compiles || !report.Fits {
		t.Errorf("got %+v", report)
	}
}

func TestMemoryIsSplitByWhatItHoldsAtEachLaunch(t *testing.T) {
	r := NewRun()
	add(r, Cost{Code: 4, Arguments: 100, Outputs: 50}, "forward")
	add(r, Cost{Code: 6, Arguments: 150, Outputs: 100, Temporaries: 400}, "backward")
	add(r, Cost{Arguments: 200, Outputs: 300, Aliased: 100}, "update")
	r.NoteRoles(TensorRoles{
		Parameters: []Block{{Born: 0, Bytes: 100}}, Gradients: []Block{{Born: 1, Bytes: 100}}, State: []Block{{Born: 2, Bytes: 200}},
	}, true)

	report := reportOf(r, v5e(t), 1)
	peak := Split{Parameters: 100, Gradients: 100, Rest: 460}
	requireEqual(t, report.Timeline, Split{Parameters: 100, Rest: 60}, peak, Split{Parameters: 100, Gradients: 100, State: 200, Rest: 10})
	if report.PeakBytes != 660 || report.AtPeak != peak {
		t.Errorf("the peak is %d bytes, split as %+v", report.PeakBytes, report.AtPeak)
	}
}

func TestARunThatDoesNotFitIsToldWhereItWould(t *testing.T) {
	for _, test := range []struct {
		bytes, ranks int
		fits         bool
		wouldFit     []string
	}{
		{v5e(t).Memory, 1, true, nil},
		{v5e(t).Memory + 1, 1, false, []string{"v4-8", "v6e-1", "tpu7x-8", "v5p-8"}},
		{40 * gibibyte, 8, false, []string{"tpu7x-8", "v5p-16"}},
		{200 * gibibyte, 1, false, nil},
	} {
		r := NewRun()
		add(r, Cost{Temporaries: test.bytes}, "mm")
		if report := reportOf(r, v5e(t), test.ranks); report.Fits != test.fits || !slices.Equal(report.WouldFit, test.wouldFit) {
			t.Errorf("%+v gave %v and %v", test, report.Fits, report.WouldFit)
		}
	}
}

func TestAProgramThatTheCompilerFindsTooLargeDoesNotFit(t *testing.T) {
	r := NewRun()
	add(r, Cost{}, "mm").isTooLarge = true
	if reportOf(r, v5e(t), 1).Fits {
		t.Error("it fits")
	}
}

// A run with no programs has nothing to compile, so its whole report needs no libtpu.
func TestReadsAndFallbacksAreReportedWithTheirLines(t *testing.T) {
	report := NewRun().Report(host.Host{}, v5e(t), script, []explain.Event{
		{Kind: explain.Read, Site: 1, Cause: "item", Count: 4},
		{Kind: explain.Compile, Site: 2, Cause: "first run", Count: 1},
		{Kind: explain.Fallback, Site: 3, Cause: "aten::x", Count: 2},
	}, &Progress{})
	requireEqual(t, report.HostReads, Finding{What: "item", Where: "train.py:1", Count: 4})
	requireEqual(t, report.Fallbacks, Finding{What: "aten::x", Where: "train.py:3", Count: 2})
	if report.TPU != "v5e-1" || report.Command != "train.py" || report.Passes() {
		t.Errorf("got %+v", report)
	}
}
