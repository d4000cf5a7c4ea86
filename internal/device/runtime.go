// Package device owns the backend: its choice, its launch queues, its counters and its generators.
//
// Methods that touch a Recorder or the program cache need the caller's recording lock. Those that
// wait must be called without it.
package device

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/pjrt"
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

	client   *pjrt.Client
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
	client, err := host.connect()
	if err != nil {
		return nil, err
	}
	r := &Runtime{
		Platform: client.Platform, Shaper: bucket.NewShaper(), Observe: func(Launched) {},
		client: client, programs: cache.NewPrograms(maxPrograms),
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

var errStopping = errors.New("the process is exiting")

// executable returns the cache's entry for a launch's program. Whether it compiles is decided and
// counted here, in the order of recording, so the count never depends on timing.
func (r *Runtime) executable(launch *graph.Launch) (entry *cache.Entry, compiles bool) {
	program, results := launch.Program, len(launch.Outputs)+min(len(launch.Checks), 1)
	entry, hit := r.programs.Get(program.Key(), func() (*pjrt.Executable, error) {
		if r.stopping.Load() {
			return nil, errStopping
		}
		text, err := program.Module(r.Platform)
		if err != nil {
			return nil, err
		}
		defer func(start time.Time) { r.Counters.compileTime.Add(int64(time.Since(start))) }(time.Now())
		executable, err := r.client.Compile(text, results, CompileOptions(r.Platform))
		if err != nil {
			return nil, fmt.Errorf("XLA could not compile a program: %w", err)
		}
		return executable, nil
	})
	if !hit {
		r.Counters.compiles++
	}
	return entry, !hit
}
