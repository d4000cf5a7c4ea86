package compile

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"torchtpu-go/internal/host"
)

const (
	// progressPatience is how long builds may keep a script waiting before they are shown.
	progressPatience = 2 * time.Second
	// Builds with less than progressPause between them are counted together, as those of one step should be.
	progressPause    = time.Second
	progressInterval = 250 * time.Millisecond
	// eraseLine takes a terminal's cursor to the start of its line, and blanks that line.
	eraseLine = "\r\x1b[K"
)

// progress keeps one line on a terminal that says how far a long run of builds has come. It only
// watches, so nothing that is cut or computed can depend on it. The nil progress shows nothing.
type progress struct {
	terminal io.Writer
	now      func() time.Time
	// later has a function called on another goroutine, after progressInterval.
	later func(func())

	lock          sync.Mutex
	queued, built int
	// waited is the time for which some build was unfinished, up to the moment updated.
	waited  time.Duration
	updated time.Time
	// line is what the terminal shows.
	line                 string
	isTicking, isStopped bool
}

// progressOn returns the progress to show on a stream, which is nil unless that is the first rank's terminal.
func progressOn(stream *os.File, machine host.Host) (*progress, error) {
	isWanted, err := machine.Switch("TORCH_TPU_PROGRESS", true)
	// Ranks on the CPU backend join no world, so there only the launcher's variable tells them apart.
	isFirstRank := machine.World.Rank == 0 && cmp.Or(machine.Environment["RANK"], "0") == "0"
	if !isWanted || !isFirstRank || machine.Environment["TERM"] == "dumb" || !term.IsTerminal(int(stream.Fd())) {
		return nil, err
	}
	return &progress{terminal: stream, now: time.Now, later: func(f func()) { time.AfterFunc(progressInterval, f) }}, nil
}

// queue counts a build that is to be done, and finish one that has been. They may come in either order.
func (p *progress) queue()  { p.update(func() { p.queued++ }) }
func (p *progress) finish() { p.update(func() { p.built++ }) }

// stop erases the line for good.
func (p *progress) stop() { p.update(func() { p.isStopped = true }) }

func (p *progress) tick() { p.update(func() { p.isTicking = false }) }

// update makes a change, and then brings the terminal up to date. So the last build has erased the
// line before its launch can run, and what the script then prints starts on a clean one.
func (p *progress) update(change func()) {
	if p == nil {
		return
	}
	p.lock.Lock()
	defer p.lock.Unlock()
	now := p.now()
	switch elapsed := now.Sub(p.updated); {
	case p.built < p.queued:
		p.waited += elapsed
	case p.built == p.queued && elapsed > progressPause:
		p.queued, p.built, p.waited = 0, 0, 0
	}
	p.updated = now
	change()

	isBusy, line := p.built < p.queued && !p.isStopped, ""
	if isBusy && p.waited >= progressPatience {
		line = fmt.Sprintf("torchtpu: compiling, %d of %d programs done, %d s", p.built, p.queued, p.waited/time.Second)
	}
	if line != p.line {
		p.line = line
		// A terminal that has gone away is no reason to stop the script.
		_, _ = io.WriteString(p.terminal, eraseLine+line)
	}
	if isBusy && !p.isTicking {
		p.isTicking = true
		p.later(p.tick)
	}
}
