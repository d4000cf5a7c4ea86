package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/schedule/padding"
)

// loop runs the steps of a script with one history.
type loop struct {
	*script
	history *History
	policy  Policy
}

func newLoop() *loop { return &loop{script: record(""), history: NewHistory(true)} }

// run records some statements, and returns their launches. The variable w is a parameter.
func (l *loop) run(format string, sizes ...any) []Launch {
	if l.add(fmt.Sprintf(format, sizes...)); l.variables["w"] != nil {
		l.variables["w"].value.IsParameter = true
	}
	launches := l.flush(l.history, l.policy)
	clear(l.variables)
	return launches
}

// ranAt returns the sizes at which each first input ran.
func (l *loop) ranAt(format string, sizes ...int) (padded []int) {
	for _, size := range sizes {
		padded = append(padded, l.run(format, size)[0].Program.Inputs[0].Dims[0])
	}
	return padded
}

func requireSizes(t *testing.T, got []int, want ...int) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got the sizes %v, not %v", got, want)
	}
}

func TestSizesArePaddedOnlyIfTheyChangeFromStepToStep(t *testing.T) {
	requireSizes(t, newLoop().ranAt("x = %d; y = sin x; step", 20, 27, 30, 40, 20), 20, 32, 32, 64, 20)
	requireSizes(t, newLoop().ranAt("x = %d; y = sin x", 20, 27, 30, 40), 20, 27, 30, 40)
}

func TestASizeThatSettlesRunsExactlyAgain(t *testing.T) {
	got := newLoop().ranAt("x = %d; y = sin x; step", append([]int{9}, slices.Repeat([]int{13}, 18)...)...)
	requireSizes(t, got[15:], 16, 16, 13, 13)
}

func TestAnotherModelStartsAtItsExactSizes(t *testing.T) {
	requireSizes(t, newLoop().ranAt("w = %d; y = sin w; step", 20, 21, 22, 23, 24, 25, 26), 20, 21, 22, 23, 24, 32, 32)
}

func TestALoopAfterASweepComesToRunAsInANewProcess(t *testing.T) {
	const step = "x = %d %d; w = %d %d; a = sin x; b = mm a w; c = cos b; d = mm w c; step"
	lastOfLongRun := func(l *loop) (last []Launch) {
		for i := range 40 {
			last = l.run(step, 17+i%15, 600, 50, 70)
		}
		return last
	}
	swept, draw := newLoop(), rand.New(rand.NewPCG(1, 1))
	ranOpByOp := false
	for range 30 {
		size := func() int { return 9 + draw.IntN(500) }
		ranOpByOp = len(swept.run(step, size(), size(), size(), size())) > 1 || ranOpByOp
	}
	got, want := lastOfLongRun(swept), lastOfLongRun(newLoop())
	if !ranOpByOp || len(got) != 1 || got[0].Program.Digest() != want[0].Program.Digest() {
		t.Errorf("op by op in the sweep: %v. In the end %d launches, the first on %v", ranOpByOp, len(got), got[0].Program.Inputs)
	}
}

func TestIrregularWorkRunsOpByOpUntilItRepeats(t *testing.T) {
	l, draw := newLoop(), rand.New(rand.NewPCG(1, 1))
	var counts []int
	for i := range 32 {
		text := "x = 5;"
		for j := range 9 {
			if i < 16 {
				j = draw.Int()
			}
			text += fmt.Sprintf("x = op%d x;", j%4)
		}
		counts = append(counts, len(l.run("%s step", text)))
	}
	requireSizes(t, []int{counts[0], counts[15], counts[16], counts[31]}, 1, 9, 9, 1)
	neverReturned := len(slices.DeleteFunc(counts[:16], func(count int) bool { return count == 1 }))
	if text := l.history.String(); !strings.Contains(text, fmt.Sprint("op by op: ", neverReturned)) {
		t.Errorf("the history is\n%s", text)
	}
}

func TestNewProgramsOfNewKindsNeverRunOpByOp(t *testing.T) {
	l := newLoop()
	for i := range 40 {
		requireSizes(t, []int{len(l.run("x = 5; x = sin x; x = cos x; x = sin x; x = cos x; x = op%d x; step", i))}, 1)
	}
}

func TestWhatHasLongBeenUnusedIsForgotten(t *testing.T) {
	l := newLoop()
	requireSizes(t, l.ranAt("x = %d; y = sin x; step", 20, 27), 20, 32)
	for range 1 << 16 {
		l.Steps.GoOn()
		l.Steps.End()
	}
	requireSizes(t, l.ranAt("x = %d; y = sin x; step", 27), 27)
}

func TestInTheDeterministicModeNoHistoryChangesAProgram(t *testing.T) {
	const step = "x = %d 24 64 4; w = 24; y = mm x w; step"
	long := newLoop()
	long.ranAt(step, 35, 38, 100)
	long.policy.IsDeterministic = true
	var all []Launch
	for _, size := range append([]int{35, 38, 41, 50}, slices.Repeat([]int{44}, 20)...) {
		resumed := newLoop()
		resumed.policy.IsDeterministic = true
		all = slices.Concat(all, long.run(step, size), resumed.run(step, size))
	}
	if requireSizes(t, all[0].Program.Inputs[0].Dims, 64, 24, 64, 4); distinct(all) != 1 {
		t.Errorf("there are %d programs", distinct(all))
	}
}

func TestACollectiveAndASharedValueAreNeverPadded(t *testing.T) {
	l := newLoop()
	l.policy.Padding = padding.Force
	requireSizes(t, slices.Concat(l.ranAt("x = %d; y = sum0 x", 20), l.ranAt("x = %d; y = sin x", 20)), 20, 23)
	l.add("x = 20").variables["x"].value.IsShared = true
	requireSizes(t, l.run("y = sin x")[0].Program.Inputs[0].Dims, 20)
}

func TestAPanicWhilePaddingLeavesTheExactProgram(t *testing.T) {
	s := record("x = 20; x = sin x").cut(&History{}, Policy{Cut: Last})
	if s.Err == nil || s.String() != "[1] = {sin}[0*]\n" {
		t.Errorf("got %q and %v", s.String(), s.Err)
	}
}
