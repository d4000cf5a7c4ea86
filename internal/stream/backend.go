// Package stream takes each device's work from its tape to its queue. It asks for a schedule when a cut is due, binds
// that to buffers, and says when a thread waits and is given its error.
//
// One lock covers all recording. It is never held during a wait, a transfer or a compilation.
package stream

import (
	"math"
	"sync"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/tape"
)

// Backend is a started plugin, with a stream for each of its devices. Its lock is the recording lock.
type Backend struct {
	sync.Mutex
	// Platform is the plugin's name for its hardware, for the user's eyes.
	Platform string
	Streams  []*Stream
	Compiler *compile.Compiler
	Steps    tape.Steps
	History  *schedule.History
	Counters Counters
	Timeline Timeline
	// PolicyOf gives the choices that the user has made for a thread.
	PolicyOf func(thread int) schedule.Policy
	// Observe sees each launch of a program.
	Observe func(*outcome.Launch, device.Submitted)
	// Warnings wait here until replies take them to the user. Each kind is given once.
	Warnings chan string

	// CatchUp is to record the calls that have been made and not yet recorded.
	CatchUp func()

	// Recomputes lets a step that does not fit drop values.
	Recomputes bool

	printsSchedules, hasAnnounced bool
}

// Start connects to the backend that the host asks for.
func Start(machine host.Host) (*Backend, error) {
	settings, err := compile.SettingsOf(machine)
	if err != nil {
		return nil, err
	}
	limit, err := machine.Size(device.LimitVariable, math.MaxInt)
	if err != nil {
		return nil, err
	}
	printsSchedules, err := machine.Switch("TORCH_TPU_PRINT_SCHEDULES", false)
	if err != nil {
		return nil, err
	}
	recomputes, err := machine.Switch(RecomputeVariable, true)
	if err != nil {
		return nil, err
	}
	merge, err := machine.Keyword("TORCH_TPU_MERGE", "auto", "early")
	if err != nil {
		return nil, err
	}
	client, err := machine.Connect()
	if err != nil {
		return nil, err
	}
	b := &Backend{
		Platform: client.Platform, History: schedule.NewHistory(settings.Verifies), Warnings: make(chan string, 8), printsSchedules: printsSchedules,
		PolicyOf: func(int) schedule.Policy { return schedule.Policy{} }, Observe: func(*outcome.Launch, device.Submitted) {}, CatchUp: func() {},
	}
	b.History.MergesEarly, b.Recomputes = merge == "early", recomputes
	b.Compiler = compile.New(machine, client, settings, func(text string) { b.Warnings <- text })
	b.Compiler.OnBuilt, b.Counters.compiler, b.Counters.plugin = b.Timeline.add, b.Compiler, client.Plugin()
	for _, hardware := range client.Devices {
		q, err := device.NewQueue(hardware, b.Compiler, limit, b.Timeline.addLaunch)
		if err != nil {
			return nil, err
		}
		s := newStream(b, q)
		if chip := machine.Chip(); b.Compiler.Target.StoresTiles {
			s.Memory.Tiled = func(t hlo.Type) int {
				return cost.TiledBytes(stablehlo.Type{DType: t.DType.String(), Dims: t.Dims}, chip)
			}
		}
		b.Streams = append(b.Streams, s)
	}
	return b, nil
}

// Lock takes the recording lock, and catches up. So whoever holds it sees every call that has been made.
func (b *Backend) Lock() {
	b.Mutex.Lock()
	b.CatchUp()
}

// Locked runs a function under the recording lock.
func (b *Backend) Locked(run func()) {
	b.Lock()
	defer b.Unlock()
	run()
}

// Stream returns that of a device whose index came from the user.
func (b *Backend) Stream(index int) (*Stream, error) {
	if index < 0 || index >= len(b.Streams) {
		return nil, fault.New(fault.Runtime, "there is no device tpu:%d: the backend has %d", index, len(b.Streams))
	}
	return b.Streams[index], nil
}

// Flush launches the pending work of every device, and does not wait for it. It takes the lock.
func (b *Backend) Flush() {
	for _, s := range b.Streams {
		b.Locked(s.FlushAll)
	}
}

// EndStep is for the end of an optimizer's step. It needs the lock.
func (b *Backend) EndStep() {
	b.Steps.End()
	for _, s := range b.Streams {
		s.Dry.NoteProgress()
	}
}

// TakeWarning returns the oldest warning that the user has not seen, or nil.
func (b *Backend) TakeWarning() *string {
	// Every reply asks, and this is quicker than the select.
	if len(b.Warnings) == 0 {
		return nil
	}
	select {
	case warning := <-b.Warnings:
		text := warning
		return &text
	default:
		return nil
	}
}
