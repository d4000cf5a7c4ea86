package stream

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/program"
)

// Interval is a launch, a compile or a load, for torch.profiler. Its times are Unix microseconds.
type Interval struct {
	Name string `json:"name"`
	// IsLaunch tells the device's work from the compiler's.
	IsLaunch bool  `json:"is_launch"`
	Start    int64 `json:"start"`
	End      int64 `json:"end"`
}

// Timeline collects intervals while it is on. It needs no lock.
type Timeline struct {
	isOn      atomic.Bool
	lock      sync.Mutex
	intervals []Interval
}

// Swap turns the timeline on or off, and returns the intervals so far.
func (t *Timeline) Swap(on bool) (intervals []Interval) {
	t.lock.Lock()
	defer t.lock.Unlock()
	t.isOn.Store(on)
	intervals, t.intervals = t.intervals, nil
	return intervals
}

func (t *Timeline) addLaunch(p *program.Program, start time.Time) { t.add("launch", p, start) }

func (t *Timeline) add(action string, p *program.Program, start time.Time) {
	if !t.isOn.Load() {
		return
	}
	const mostNames = 6
	names := p.Ops()
	if len(names) > mostNames {
		names = append(slices.Clip(names[:mostNames]), "...")
	}
	name := "tpu::" + action + "(" + strings.Join(names, ", ") + ")"
	t.lock.Lock()
	defer t.lock.Unlock()
	t.intervals = append(t.intervals, Interval{name, action == "launch", start.UnixMicro(), time.Now().UnixMicro()})
}
