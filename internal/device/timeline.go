package device

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/graph"
)

// Span is a launch, a compile or a load, for torch.profiler. Its times are Unix microseconds.
type Span struct {
	Name string `json:"name"`
	// IsLaunch tells the device's work from the compiler's.
	IsLaunch bool  `json:"is_launch"`
	Start    int64 `json:"start"`
	End      int64 `json:"end"`
}

// Timeline collects spans while it is on. It needs no lock.
type Timeline struct {
	isOn  atomic.Bool
	lock  sync.Mutex
	spans []Span
}

// Swap turns the timeline on or off, and returns the spans so far.
func (t *Timeline) Swap(on bool) (spans []Span) {
	t.lock.Lock()
	defer t.lock.Unlock()
	t.isOn.Store(on)
	spans, t.spans = t.spans, nil
	return spans
}

func (t *Timeline) add(action string, program *graph.Program, start time.Time) {
	if !t.isOn.Load() || program == nil {
		return
	}
	const mostNames = 6
	names := program.Ops()
	if len(names) > mostNames {
		names = append(slices.Clip(names[:mostNames]), "...")
	}
	name := "tpu::" + action + "(" + strings.Join(names, ", ") + ")"
	t.lock.Lock()
	defer t.lock.Unlock()
	t.spans = append(t.spans, Span{name, action == "launch", start.UnixMicro(), time.Now().UnixMicro()})
}
