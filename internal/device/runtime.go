// Package device owns the backend: its choice, its launch queues, its counters and its generators.
//
// Methods that touch a Recorder or the program cache need the caller's recording lock. Those that
// wait must be called without it.
package device

import (
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
)

// Each executable for the CPU takes many memory mappings, of which Linux allows a process 65,530.
const maxPrograms = 512

// Runtime is a started backend.
type Runtime struct {
	Platform string
	Devices  []*Device
	Counters Counters
	Shaper   *bucket.Shaper
	// Observe sees each launch of a program.
	Observe func(Launched)
	// IsDry makes launches compile and run nothing.
	IsDry bool
	// Warning waits here until a reply takes it to the user.
	Warning atomic.Pointer[string]

	*compiler
	programs *cache.Programs
	stopping atomic.Bool
}

// Launched is a launch with its executable, which is nil in a dry run.
type Launched struct {
	*graph.Launch
	Entry    *cache.Entry
	Compiles bool
}

// Start connects to the backend that the host asks for.
func Start(host Host) (*Runtime, error) {
	disk, err := host.Disk()
	if err != nil {
		return nil, err
	}
	client, err := host.connect()
	if err != nil {
		return nil, err
	}
	r := &Runtime{
		Platform: client.Platform, Shaper: bucket.NewShaper(), Observe: func(Launched) {},
		programs: cache.NewPrograms(maxPrograms),
	}
	r.compiler = &compiler{client: client, counters: &r.Counters, stopping: &r.stopping, warn: func(text string) { r.Warning.Store(&text) }}
	if disk != nil {
		if err := disk.Open(); err != nil {
			r.diskFailed(err)
		} else {
			r.disk, r.identity = disk, sync.OnceValue(func() string { return host.identity(client) })
			go r.identity()
		}
	}
	for _, hardware := range client.Devices {
		d := &Device{runtime: r, Hardware: hardware, queue: newQueue(hardware, &r.stopping)}
		d.Shaper, d.Submit = r.Shaper, d.submit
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

// Stop makes the queues drop the work that has not begun.
func (r *Runtime) Stop() { r.stopping.Store(true) }

// Building returns the entries that are still being compiled, loaded or stored.
func (r *Runtime) Building() []*cache.Entry { return r.programs.Unfinished() }

// executable returns the cache's entry for a launch's program, and whether it is yet to be built.
func (r *Runtime) executable(launch *graph.Launch) (entry *cache.Entry, isNew bool) {
	program, results := launch.Program, len(launch.Outputs)+min(len(launch.Checks), 1)
	entry, hit := r.programs.Get(program.Key(), func() cache.Built { return r.build(program, results) })
	return entry, !hit
}
