package tape

import (
	"strings"
	"testing"
)

// stepsOf marks the ends of steps among some ops. An op's letter says what it takes: a capital is a weight, x is data that
// is older than the loop, and a dot the step's own results. u is an upload, and z a factory. b ends a backward pass.
// R is a weight whose uses autograd keeps.
func stepsOf(ops string) (marked string) {
	var s Steps
	uses := map[rune]*Use{}
	for _, op := range ops {
		before := s.Now()
		if uses[op] == nil {
			uses[op] = &Use{}
		}
		switch op {
		case '.':
			s.GoOn()
		case 'b':
			s.EndBackward()
		case 'u', 'z':
			s.Make(uint64(op))
		case 'x':
			s.Start(uses[op], 1)
		case 'R':
			s.TakeWeight(uses[op], 1, &Value{Edges: uses[op].edges + 1})
		default:
			s.TakeWeight(uses[op], 1, &Value{})
		}
		marked += strings.Repeat("|", s.Now()-before) + string(op)
	}
	return marked
}

func TestAStepEndsWhenTheLoopComesRound(t *testing.T) {
	for name, want := range map[string]string{
		"a batch for each step":       "u..|u..|u..",
		"a batch in parts":            "uuu..|uuu..",
		"slices of old data":          "x.|x.|x.",
		"a recurrent cell":            "uR.R.uR..b|uR.R.",
		"decoding":                    "A.B.C.|A.B.C.|A.",
		"a mask in every layer":       "uzA.zB.zC.uz|A.zB.zC.",
		"a buffer in every layer":     "xA.xB.xC.x|A.xB.",
		"accumulation":                "uA.B..b|uA.B..b|u",
		"an update by hand":           "A.B.b.|A.B.",
		"no model after one":          "uA.B.u.|u.|u.",
		"stages that take no weights": "u.......",
	} {
		if got := stepsOf(strings.ReplaceAll(want, "|", "")); got != want {
			t.Errorf("%s: got %s, not %s", name, got, want)
		}
	}
}

func TestAnEmptyStepIsNotCounted(t *testing.T) {
	var s Steps
	s.GoOn()
	s.End()
	if s.End(); s.Now() != 2 {
		t.Errorf("this is step %d", s.Now())
	}
}
