// Package device owns the started backend: the queue and the memory of each of its devices.
//
// Methods that touch a Recorder need the caller's recording lock. Those that
// wait must be called without it.
package device

import (
	"math"

	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/host"
)

// Runtime is a started backend.
type Runtime struct {
	Platform string
	Devices  []*Device
	Compiler *compile.Compiler
	Counters Counters
	Timeline Timeline
	Shaper   *bucket.Shaper
	// Observe sees each launch of a program.
	Observe func(Launched)
	// IsDry makes launches compile and run nothing.
	IsDry bool
	// KeepsIntegers exempts small work on integers from that. Ranks check each other and exchange objects by such.
	KeepsIntegers bool
	// Warnings wait here until replies take them to the user. Each kind is given once.
	Warnings chan string

	starts *graph.StartTable
}

// Launched is a launch with its executable, which is nil in a dry run.
type Launched struct {
	*graph.Launch
	Entry    *cache.Entry
	Compiles bool
}

// Start connects to the backend that the host asks for.
func Start(machine host.Host) (*Runtime, error) {
	settings, err := compile.SettingsOf(machine)
	if err != nil {
		return nil, err
	}
	limit, err := machine.Size(limitVariable, math.MaxInt)
	if err != nil {
		return nil, err
	}
	client, err := machine.Connect()
	if err != nil {
		return nil, err
	}
	r := &Runtime{Platform: client.Platform, Shaper: bucket.NewShaper(settings.Verifies), starts: graph.NewStartTable(), Observe: func(Launched) {}, Warnings: make(chan string, 8)}
	r.Compiler = compile.New(machine, client, settings, func(text string) { r.Warnings <- text })
	r.Compiler.OnBuilt, r.Counters.compiler, r.Counters.plugin = r.Timeline.add, r.Compiler, client.Plugin()
	for _, hardware := range client.Devices {
		q, err := newQueue(hardware, r.Compiler, limit, &r.Timeline)
		if err != nil {
			return nil, err
		}
		d := &Device{runtime: r, Hardware: hardware, queue: q, budget: q.budget}
		d.Shaper, d.Submit, d.Issue, d.Verifies, d.MemoryLimit = r.Shaper, d.submit, d.issue, settings.Verifies, q.Limit
		r.Devices = append(r.Devices, d)
	}
	return r, nil
}

// Device returns the device at an index that came from the user.
func (r *Runtime) Device(index int) (*Device, error) {
	if index < 0 || index >= len(r.Devices) {
		return nil, fault.New(fault.Runtime, "there is no device tpu:%d: the backend has %d", index, len(r.Devices))
	}
	return r.Devices[index], nil
}

// TakeWarning returns the oldest warning that the user has not seen, or nil.
func (r *Runtime) TakeWarning() *string {
	// Every reply asks, and this is quicker than the select.
	if len(r.Warnings) == 0 {
		return nil
	}
	select {
	case warning := <-r.Warnings:
		text := warning
		return &text
	default:
		return nil
	}
}
