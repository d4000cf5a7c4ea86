package compile

import (
	"os"
	"strings"
	"testing"
	"time"

	"torchtpu-go/internal/host"
)

// screen is a progress whose terminal and clock belong to the test.
type screen struct {
	*progress
	t       *testing.T
	written strings.Builder
	clock   time.Time
	ticks   []func()
}

func newScreen(t *testing.T) *screen {
	s := &screen{t: t, clock: time.Unix(0, 0)}
	s.progress = &progress{terminal: &s.written, now: func() time.Time { return s.clock }, later: func(f func()) { s.ticks = append(s.ticks, f) }}
	return s
}

func (s *screen) pass(d time.Duration) {
	for ; d > 0; d -= progressInterval {
		due := s.ticks
		s.clock, s.ticks = s.clock.Add(progressInterval), nil
		for _, tick := range due {
			tick()
		}
	}
}

// expect checks the lines that have replaced each other since it was last called. The empty one is an erasure.
func (s *screen) expect(lines ...string) {
	s.t.Helper()
	want := ""
	for _, line := range lines {
		want += eraseLine + line
	}
	if got := s.written.String(); got != want {
		s.t.Errorf("got %q, want %q", got, want)
	}
	s.written.Reset()
}

func TestALongWaitIsShownAndThenErased(t *testing.T) {
	s := newScreen(t)
	s.queue()
	s.queue()
	s.pass(progressPatience - progressInterval)
	s.expect()
	s.pass(progressInterval + time.Second)
	s.expect("torchtpu: compiling, 0 of 2 programs done, 2 s", "torchtpu: compiling, 0 of 2 programs done, 3 s")
	s.finish()
	s.finish()
	s.expect("torchtpu: compiling, 1 of 2 programs done, 3 s", "")
	s.pass(time.Minute)
	s.expect()
	if len(s.ticks) != 0 {
		t.Error("it still ticks")
	}
}

func TestShortBuildsAddUpOnlyIfTheyFollowEachOther(t *testing.T) {
	for pause, lines := range map[time.Duration][]string{
		progressPause / 2: {"torchtpu: compiling, 1 of 2 programs done, 2 s", ""},
		progressPause * 2: nil,
	} {
		s := newScreen(t)
		for range 2 {
			s.queue()
			s.pass(1250 * time.Millisecond)
			s.finish()
			s.pass(pause)
		}
		s.expect(lines...)
	}
}

func TestABuildMayFinishBeforeItIsCounted(t *testing.T) {
	s := newScreen(t)
	s.finish()
	s.pass(time.Minute)
	s.queue()
	s.pass(time.Minute)
	s.expect()
}

func TestStoppingErasesTheLineForGood(t *testing.T) {
	s := newScreen(t)
	s.queue()
	s.pass(progressPatience)
	s.stop()
	s.pass(time.Minute)
	s.finish()
	s.expect("torchtpu: compiling, 0 of 1 programs done, 2 s", "")
}

func TestOnlyTheFirstRanksTerminalShowsProgress(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer terminal.Close()
	file, err := os.Create(t.TempDir() + "/log")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	with := func(name, value string) host.Host { return host.Host{Environment: map[string]string{name: value}} }
	for _, c := range []struct {
		stream             *os.File
		machine            host.Host
		isShown, isRefused bool
	}{
		{terminal, host.Host{}, true, false},
		{file, with("TORCH_TPU_PROGRESS", "1"), false, false},
		{terminal, host.Host{World: host.World{Rank: 1, Size: 2}}, false, false},
		{terminal, with("TORCH_TPU_PROGRESS", " False "), false, false},
		{terminal, with("RANK", "0"), true, false},
		{terminal, with("RANK", "1"), false, false},
		{terminal, with("TERM", "dumb"), false, false},
		{file, with("TORCH_TPU_PROGRESS", "perhaps"), false, true},
	} {
		if p, err := progressOn(c.stream, c.machine); (p != nil) != c.isShown || (err != nil) != c.isRefused {
			t.Errorf("%s with %+v gave %v and %v", c.stream.Name(), c.machine, p, err)
		}
	}
}
