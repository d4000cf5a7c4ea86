package session

import (
	"maps"
	"testing"
)

func TestAThreadHeedsItsOwnBlocksAndElseTheLatestOfAnother(t *testing.T) {
	b := newBlocks(Choices{}, nil)
	require := func(scopes ...string) {
		t.Helper()
		for thread, want := range scopes {
			if got := b.of(thread).Scope; got != want {
				t.Errorf("thread %d has the scope %q, not %q", thread, got, want)
			}
		}
	}
	b = b.with(block{Choices{Scope: "a"}, 1, 0, false}).with(block{Choices{Scope: "b"}, 2, 1, false})
	require("a", "b", "b")
	b = b.with(block{Choices{Scope: "c"}, 3, 0, true})
	require("a/c", "b", "b")
	b = b.without(3).without(1)
	require("b", "b", "b")
	b = b.without(2)
	require("", "", "")
}

func TestABlockLeavesTheSettingsThatItDoesNotName(t *testing.T) {
	b := newBlocks(Choices{}, nil).with(block{Choices{Options: map[string]string{"x": "1", "y": "1"}}, 1, 0, false})
	b = b.with(block{Choices{Options: map[string]string{"y": "2"}}, 2, 0, false}).with(block{Choices{Scope: "a"}, 3, 1, false})
	for thread := range 3 {
		if got := b.of(thread); got.Scope != "a" || !maps.Equal(got.Options, map[string]string{"x": "1", "y": "2"}) {
			t.Errorf("thread %d has %+v", thread, got)
		}
	}
}
