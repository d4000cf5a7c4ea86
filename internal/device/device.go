package device

import (
	"cmp"
	"errors"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// Device is one device of a Runtime, with its pending and queued work.
type Device struct {
	Hardware pjrt.Device
	graph.Recorder
	runtime *Runtime
	queue   *queue
	*budget
	// waiting holds the jobs whose batches have not been issued.
	waiting []*job
}

var errNotRun = errors.New("this tensor has no values: it was computed or updated in a dry run")

// submit runs in the middle of a cut, so it lets no panic through. It starts the launch's compile.
func (d *Device) submit(launch *graph.Launch) {
	r, event, j := d.runtime, Launched{Launch: launch}, &job{Launch: launch, allocated: d.Memory.Allocated}
	isSkipped := r.IsDry && !(r.KeepsIntegers && hasOnlyKnownIntegers(launch))
	if r.IsDry {
		// What a dry run holds takes no memory.
		launch.Bytes = 0
	}
	if launch.Program != nil {
		r.Counters.launches++
		if r.Compiler.Target.PinsStarts {
			r.starts.Pin(launch)
		}
		if !isSkipped && !launch.RunsOnHost() {
			event.Compiles = j.compile(r.Compiler)
			event.Entry = j.entry
		}
		launch.Failure = cmp.Or(launch.Failure, fault.Catch(func() { r.Observe(event) }))
	}
	if !isSkipped {
		d.waiting = append(d.waiting, j)
		return
	}
	for _, output := range launch.Outputs {
		output.IsSkipped = true
	}
	j.err = errNotRun
	j.settleCells()
	if launch.Failure != nil && !launch.IsAside() {
		launch.Batch.Span.Fail(launch.Calls[0], launch.Failure)
	}
}

// issue queues the jobs of a batch, and reports whether there are any.
func (d *Device) issue(b *graph.Batch) bool {
	var jobs []*job
	d.waiting = slices.DeleteFunc(d.waiting, func(j *job) bool {
		if j.Batch == b {
			jobs = append(jobs, j)
		}
		return j.Batch == b
	})
	if jobs == nil {
		return false
	}
	for _, j := range jobs {
		if j.entry != nil {
			if j.compiled != j.Program {
				j.entry.Release()
				j.compile(d.runtime.Compiler)
			}
			if j.isInDoubt = !d.surelyAdmits(j.Launch, j.entry); !j.isInDoubt {
				d.count(j.Launch, j.entry)
			}
		}
		j.expectVerdict()
	}
	jobs[0].batch, jobs[len(jobs)-1].isLast = jobs, true
	d.queue.push(jobs)
	return true
}

func hasOnlyKnownIntegers(launch *graph.Launch) bool {
	// A collective within a larger program needs the other ranks' devices.
	if launch.Collective != nil && len(launch.Program.Kernels) > 1 {
		return false
	}
	return !slices.ContainsFunc(slices.Concat(launch.Inputs, launch.Outputs), func(c *graph.Cell) bool {
		return c.IsSkipped || c.Type.DType.IsInexact() || c.Type.Bytes() >= dryUploadBytes
	})
}

// Idle returns the fence after everything that has been launched.
func (d *Device) Idle() Fence { return d.queue.fence(0) }

// Mark is Idle, with the time at which it is reached.
func (d *Device) Mark() *Mark { return d.queue.markAfter(func(*job) bool { return true }) }

// AfterCollectives returns the fence after every launch that other ranks take part in.
func (d *Device) AfterCollectives() Fence {
	return d.queue.markAfter(func(j *job) bool { return j.Collective != nil }).Fence
}

// AfterChecks returns the fence after every batch in which a check may fail.
func (d *Device) AfterChecks() Fence {
	return d.queue.markAfter(func(j *job) bool { return j.Batch.IsDoubtful }).Fence
}

// AfterDoubts returns the fence after every launch that was not known to compile and fit when it was made.
// In a loop that has settled there are none.
func (d *Device) AfterDoubts() Fence {
	return d.queue.markAfter(func(j *job) bool { return j.isInDoubt }).Fence
}

// Room returns the fence after which the queue is short enough for recording to go on.
func (d *Device) Room() Fence { return d.queue.fence(d.queue.mostInFlight + maxWaiting) }

// Upload copies row-major data to the device. It needs no lock.
func (d *Device) Upload(t hlo.Type, data []byte) (pjrt.Buffer, error) {
	buffer, err := d.Hardware.Upload(data, t.DType.String(), t.Dims)
	return buffer, classify(err)
}

// A dry run leaves out uploads from this size, so that it needs no memory for a model.
const dryUploadBytes = 1 << 20

// Placeholder returns a value with no content, if a dry run is to skip an upload of this type.
func (d *Device) Placeholder(t hlo.Type) *graph.Value {
	if !d.runtime.IsDry || t.Bytes() < dryUploadBytes {
		return nil
	}
	value := d.AdoptUpload(t, nil)
	value.Cell().Err, value.Cell().IsSkipped = errNotRun, true
	return value
}
