// Package device owns the started backend: its launch queues, its counters and its generators.
//
// Methods that touch a Recorder or the program cache need the caller's recording lock. Those that
// wait must be called without it.
package device

import (
	"math"
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/host"
)

// Each executable for the CPU takes many memory mappings, of which Linux allows a process 65,530.
const maxPrograms = 512

// Runtime is a started backend.
type Runtime struct {
	Platform string
	Devices  []*Device
	Counters Counters
	Timeline Timeline
	Shaper   *bucket.Shaper
	// Observe sees each launch of a program.
	Observe func(Launched)
	// IsDry makes launches compile and run nothing.
	IsDry bool
	// Verifies has every hit in a cache built anew and compared.
	Verifies bool
	// Warnings wait here until replies take them to the user. Each kind is given once.
	Warnings chan string

	*compiler
	programs *cache.Programs
	stopping atomic.Bool
}

// Launched is a launch with its executable, which is nil in a dry run.
type Launched struct {
	*graph.Launch
	Entry    *cache.Entry
	Compiles bool
	// Clock is the number of launches that the device had before.
	Clock int
}

// Start connects to the backend that the host asks for.
func Start(machine host.Host) (*Runtime, error) {
	disk, err := machine.Disk()
	if err != nil {
		return nil, err
	}
	numerics, err := machine.Keyword("TORCH_TPU_NUMERICS", "native", "tpu")
	if err != nil {
		return nil, err
	}
	limit, err := machine.Size(limitVariable, math.MaxInt)
	if err != nil {
		return nil, err
	}
	verifies, err := machine.Switch("TORCH_TPU_VERIFY", false)
	if err != nil {
		return nil, err
	}
	client, err := machine.Connect()
	if err != nil {
		return nil, err
	}
	r := &Runtime{
		Platform: client.Platform, Verifies: verifies, Shaper: bucket.NewShaper(verifies), Observe: func(Launched) {},
		programs: cache.NewPrograms(maxPrograms), Warnings: make(chan string, 4),
	}
	r.compiler = &compiler{
		client: client, verifies: verifies, target: graph.Target{Platform: client.Platform, RoundsAsTPU: numerics == "tpu"},
		counters: &r.Counters, timeline: &r.Timeline, stopping: &r.stopping, warn: func(text string) { r.Warnings <- text },
	}
	if disk != nil {
		if err := disk.Open(); err != nil {
			r.diskFailed(err)
		} else {
			r.disk, r.identity = disk, sync.OnceValue(func() string { return machine.Identity(client) })
			go r.identity()
		}
	}
	for _, hardware := range client.Devices {
		d := &Device{runtime: r, Hardware: hardware, Limit: capacity(hardware)}
		if d.queue, err = newQueue(hardware, &r.stopping, &r.Timeline); err != nil {
			return nil, err
		}
		if limit < d.Limit {
			d.Limit, d.limitNote = limit, " That limit is set by "+limitVariable+"."
		}
		d.Shaper, d.Submit, d.failures = r.Shaper, d.submit, &d.queue.failures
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
	select {
	case warning := <-r.Warnings:
		text := warning
		return &text
	default:
		return nil
	}
}

// Stop makes the queues drop the work that has not begun.
func (r *Runtime) Stop() { r.stopping.Store(true) }

// Building returns the entries that are still being compiled, loaded or stored.
func (r *Runtime) Building() []*cache.Entry { return r.programs.Unfinished() }

// executable returns the cache's entry for a launch's program, and whether it is yet to be built.
func (r *Runtime) executable(launch *graph.Launch) (entry *cache.Entry, isNew bool) {
	entry, hit := r.programs.Get(launch.Program.Key(), func() cache.Built { return r.build(launch) })
	return entry, !hit
}

// verifyEntry panics unless a cached executable was compiled from all that this launch would be.
func (r *Runtime) verifyEntry(event Launched) {
	s, err := r.sourceOf(event.Launch)
	if err != nil {
		panic(err)
	}
	if digest := cache.NewKey(s.parts()...); event.Compiles {
		event.Entry.Source = digest
	} else if event.Entry.Source != digest {
		panic(fault.Stale("executable for %v", event.Program.Ops()))
	}
}
