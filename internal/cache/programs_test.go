package cache

import (
	"errors"
	"testing"
)

func TestProgramsDropTheLeastRecentlyUsed(t *testing.T) {
	programs := NewPrograms(2)
	for i, step := range []struct {
		key string
		hit bool
	}{{"a", false}, {"b", false}, {"a", true}, {"c", false}, {"a", true}, {"b", false}} {
		entry, hit := programs.Get([]byte(step.key), func() Built { return Built{Err: errors.New(step.key)} })
		if _, err := entry.Wait(); hit != step.hit || err.Error() != step.key {
			t.Errorf("step %d: hit is %v, with the result of %v", i, hit, err)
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
