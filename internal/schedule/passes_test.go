package schedule

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule/padding"
	"torchtpu-go/internal/tape"
)

func TestDeadWorkIsDroppedUnlessItHasEffects(t *testing.T) {
	for text, want := range map[string][]int{
		"a = sin x; b = cos a; free a":           nil,
		"a = sin x; b = cos a; free a; free b":   {1, 0},
		"a = sin x; b = cos x; free a":           {0},
		"a = sin x; b = check a; free a; free b": nil,
		"a = sum0 x; free a":                     nil,
		// The second write may be undone, and a then needs the sine again.
		"a = sin x; a = cos x": nil,
	} {
		if got := record("x = 4;"+text).through(t, Policy{}, "take all", "drop dead work").Dead; !slices.Equal(got, want) {
			t.Errorf("%s: the dead nodes are %v, not %v", text, got, want)
		}
	}
}

func TestNoLayerIsCompiledAgainWithWhatComesBeforeOrAfter(t *testing.T) {
	for _, ops := range []int{64, 90, 140} {
		s := record("x = 4;" + numbered(3, "x = embed# x") + strings.Repeat(numbered(ops, "x = layer# x"), 5) + numbered(7, "x = loss# x"))
		if got, want := sizesOf(s.flush(nil, Policy{Padding: padding.Off})), slices.Concat([]int{3}, hlo.Repeat(ops, 5), []int{7}); !slices.Equal(got, want) {
			t.Errorf("the programs have %v kernels, not %v", got, want)
		}
	}
}

func TestALoopWithNoReadsSettlesIntoFewPrograms(t *testing.T) {
	programsOf := func(period, rounds int) int {
		s, launches := record("x = 4"), []Launch(nil)
		for i := range period * rounds {
			i %= period
			if s.add(fmt.Sprintf("x = %s%d x", []string{"mm", "op"}[min((i+5)%9, 1)], i*i%11)); Due(s.Thread) == Next {
				launches = append(launches, s.cut(nil, Policy{Cut: Next, Padding: padding.Off}).Launches...)
			}
			if len(s.Nodes) > windowOps {
				t.Fatal("pending work is not bounded")
			}
		}
		return distinct(launches)
	}
	for _, period := range []int{1, 3, 7, 45, 100, 127, 500} {
		rounds := 2000/period + 4
		if few, many := programsOf(period, rounds), programsOf(period, 3*rounds); few == 0 || many != few || many > 2+4*period/minWeight {
			t.Errorf("period %d: %d programs, then %d in a loop three times as long", period, few, many)
		}
	}
}

func TestMemoryThatOnlyPendingWorkHoldsMakesACutDue(t *testing.T) {
	s := record("")
	for i := range 4 {
		if s.add(fmt.Sprintf("x = %d; y%d = sin x; free x", maxHeldBytes/4/3, i)); (Due(s.Thread) == Next) != (i == 3) {
			t.Errorf("after freeing %d thirds of the bound, the cut is %v", i+1, Due(s.Thread))
		}
	}
}

func TestForeachOpsAreRegroupedByTensor(t *testing.T) {
	s := record(numbered(40, "p# = 4") + "y = sin p0;" + numbered(40, "p# = each_mul p#") + numbered(40, "p# = each_add p#") + "z = cos p0")
	got := partsOf(s.through(t, Policy{}, "take all", "drop dead work", "regroup lists"))
	if want := "sin" + strings.Repeat(" |"+strings.Repeat(" each_mul each_add", 8), 5) + " | cos"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestCollectivesJoinOnlyTheirOwnGroupAndNoCheck(t *testing.T) {
	for _, want := range []string{"sin | sum0 | cos", "sin sum1 cos sum1 tan", "sum1 sin | sum2 cos", "check sin | sum1 cos", "sum1 check", "sum0 | sum0"} {
		s := record("x = 4")
		for op := range strings.FieldsSeq(strings.ReplaceAll(want, "|", "")) {
			s.add("x = " + op + " x")
		}
		if got := partsOf(s.through(t, Policy{}, "take all", "drop dead work", "cut at collectives")); got != want {
			t.Errorf("got %s, not %s", got, want)
		}
	}
}

func TestAPartialWriteIsCutFromAReadOfALargeArray(t *testing.T) {
	for text, want := range map[string]string{
		"x = 1000000; y = sin x; x = put x":            "sin | put",
		"x = 1000; y = sin x; x = put x":               "sin put",
		"x = 1000000; z = 4; y = sin z; x = put x":     "sin put",
		"x = 1000000; x = put x; y = sin x; x = put x": "put sin | put",
		"x = 1000000; x = put x; x = put x; y = sin x": "put put sin",
	} {
		if got := partsOf(record(text).through(t, Policy{}, "take all", "drop dead work", "cut before partial writes")); got != want {
			t.Errorf("%s: got %s, not %s", text, got, want)
		}
	}
}

func TestAViewGoesWithTheLinkThatReadsItOrElseWithTheOneThatItReads(t *testing.T) {
	s := record("x = 4; a = view x; b = view x; c = first a; d = view c; e = second c b; f = third e")
	s.Nodes[4].BeginsProgram = true
	if got := partsOf(s.through(t, Policy{}, "take all", "drop dead work", "cut at links")); got != "a view first a view | a view second third" {
		t.Errorf("got %s", got)
	}
}

func TestAProgramReturnsOnlyWhatIsNeededAfterIt(t *testing.T) {
	s := record("x = 4; a = sin x; b = cos a; c = tan b; c = exp c; d = log a; free a; free b")
	p := s.through(t, Policy{Count: 4}, "take all", "drop dead work", "make programs")
	if got := p.Schedule.String(); got != "[1 4] = {sin cos tan exp}[0]\n" || !slices.Equal(p.Launches[0].Overwritten, []program.ID{3}) {
		t.Errorf("got %q, with %v overwritten", got, p.Launches[0].Overwritten)
	}
}

func TestAnInputIsDonatedOnlyIfNothingElseNeedsIt(t *testing.T) {
	for _, c := range []struct {
		text, want string
		prepare    func(*script)
		policy     Policy
	}{
		{text: "x = sin x; x = cos x", want: "[2] = {sin cos}[0*]"},
		{text: "y = sin x", want: "[1] = {sin}[0]"},
		{text: "x = sin x", want: "[1] = {sin}[0]", prepare: func(s *script) { s.Writes[0].KeepsOld = true }},
		{text: "x = sin x", want: "[1] = {sin}[0]", prepare: func(s *script) { s.Writes[0].Old.Retain() }},
		{text: "x = sum0 x", want: "[1] = {sum0}[0]"},
		{text: "x = sin x; y = sum0 x; x = cos x", want: "[1] = {sin}[0*] [2] = {sum0}[1] [3] = {cos}[1*]"},
		{text: "x = sin x; y = sum0 x; x = cos x", want: "[1] = {sin}[0] [2] = {sum0}[1] [3] = {cos}[1*]", policy: Policy{IsOneCall: true}},
	} {
		s := record("x = 4;" + c.text)
		if c.prepare != nil {
			c.prepare(s)
		}
		p := s.through(t, c.policy, "take all", "drop dead work", "cut at collectives", "make programs", "donate")
		if got := strings.Join(strings.Fields(p.Schedule.String()), " "); got != c.want {
			t.Errorf("%s: got %s, not %s", c.text, got, c.want)
		}
	}
}

func TestAStartIsPinnedUntilItChanges(t *testing.T) {
	history := NewHistory(true)
	pinned := func(start uint64, isDeterministic bool) []program.Start {
		s := record("x = 4; y = view x")
		s.Nodes[0].Numbers[0] = start
		return s.flush(history, Policy{PinsStarts: true, IsDeterministic: isDeterministic})[0].Program.Pinned
	}
	if got := [][]program.Start{pinned(2, true), pinned(2, false), pinned(2, false), pinned(3, false)}; fmt.Sprint(got) != "[[] [{0 2}] [{0 2}] []]" {
		t.Errorf("got %v", got)
	}
	if history.Reset(); len(pinned(3, false)) != 1 {
		t.Error("the history has outlived its reset")
	}
}

func TestEqualLayersOfATraceShareALink(t *testing.T) {
	s := record("x = 4 4; w = 4; y = embed x;" + strings.Repeat("y = mm y w;"+numbered(29, "y = op# y"), 6) + "y = mm_head y w")
	kinds := map[string]tape.OpKind{"mm": kindOfOp("mm"), "mm_head": kindOfOp("mm")}
	layered := Divide(s.Thread, nil, []*tape.Value{s.variables["y"].value}, Policy{Kinds: kinds})
	chain, inputs := layered.Chain("graph")
	if sizes := sizesOf(layered.Launches); !slices.Equal(sizes, []int{1, 60, 60, 60, 1}) || chain.Nodes[1].Kernel != chain.Nodes[3].Kernel || len(inputs) != 2 {
		t.Errorf("the links have %v kernels, and the chain %d inputs", sizes, len(inputs))
	}
}

func TestPlanningChangesNoWorkAndRepeats(t *testing.T) {
	s := record("x = 20; w = 4;" + strings.Repeat("a = sin x; x = mm a w; free a; y = check x; free y; x = sum0 x;", 30))
	w, same := s.work(), s.work()
	w.Load(-1)
	same.Load(-1)
	first := Plan(w, NewHistory(true), Policy{Cut: Last})
	if second := Plan(w, NewHistory(true), Policy{Cut: Last}); first.String() != second.String() || len(first.Launches) < 3 {
		t.Errorf("got\n%vand then\n%v", first, second)
	}
	if !reflect.DeepEqual(w, same) {
		t.Error("the work has changed")
	}
}
