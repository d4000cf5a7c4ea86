package cache

import (
	"errors"
	"testing"
	"time"
)

func TestProgramsDropTheLeastRecentlyUsed(t *testing.T) {
	programs := NewPrograms(2)
	for i, step := range []struct {
		key string
		hit bool
	}{{"a", false}, {"b", false}, {"a", true}, {"c", false}, {"a", true}, {"b", false}} {
		entry, hit := programs.Get([]byte(step.key), func() Built { return Built{CompileTime: time.Duration(step.key[0])} })
		<-entry.Ready()
		if hit != step.hit || entry.CompileTime.Load() != int64(step.key[0]) {
			t.Errorf("step %d: hit is %v, with the result of %c", i, hit, entry.CompileTime.Load())
		}
		entry.Release()
	}
}

func TestAnEntryInUseOutlivesItsEviction(t *testing.T) {
	programs, compile := NewPrograms(1), func() Built { return Built{} }
	entry, _ := programs.Get([]byte("a"), compile)
	<-entry.Finished()
	programs.Get([]byte("b"), compile)
	if holders := entry.holders.Load(); holders != 1 {
		t.Errorf("the evicted entry has %d holders, want the launch alone", holders)
	}
}

func TestAFailedBuildIsTriedAgain(t *testing.T) {
	programs := NewPrograms(2)
	for i, step := range []struct {
		outcome error
		hit     bool
	}{{errors.New("out of memory"), false}, {nil, false}, {nil, true}} {
		entry, hit := programs.Get([]byte("a"), func() Built { return Built{Err: step.outcome} })
		if _, err := entry.Wait(); hit != step.hit || err != step.outcome {
			t.Errorf("step %d: hit is %v, and the error %v", i, hit, err)
		}
		entry.Release()
	}
}
