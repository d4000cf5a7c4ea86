package device

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

const (
	// maxQueued is how many launches recording may run ahead of the device.
	maxQueued = 8
	// A plugin allocates a launch's outputs when it is issued, so few are issued ahead.
	maxIssued    = 2
	pollInterval = 50 * time.Millisecond
)

// Fence is a point in a queue. The nil Fence has already been passed.
type Fence <-chan struct{}

// Wait blocks until the fence is passed. It gives up when interrupted, which it polls, says so.
func (f Fence) Wait(interrupted func() bool) error {
	if f == nil {
		return nil
	}
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for {
		select {
		case <-f:
			return nil
		case <-poll.C:
			if interrupted() {
				return fault.New(fault.Interrupted, "interrupted")
			}
		}
	}
}

type job struct {
	*graph.Launch
	program *cache.Entry
	done    chan struct{}
	// Issuing sets either err, or running and, if the launch has checks, verdict.
	err     error
	running pjrt.Event
	verdict pjrt.Buffer
}

// queue runs launches in order. One goroutine issues them, and another sees each to its end.
type queue struct {
	hardware pjrt.Device
	stopping *atomic.Bool

	lock sync.Mutex
	// jobs holds the launches that have not ended. The first issued of them have been taken up.
	jobs     []*job
	issued   int
	changed  sync.Cond
	firstErr error
}

func newQueue(hardware pjrt.Device, stopping *atomic.Bool) *queue {
	q := &queue{hardware: hardware, stopping: stopping}
	q.changed.L = &q.lock
	running := make(chan *job, maxIssued)
	go func() {
		for {
			j := q.next()
			j.err = q.issue(j)
			j.settleCells()
			running <- j
		}
	}()
	go func() {
		for j := range running {
			q.retire(j, j.await())
		}
	}()
	return q
}

func (q *queue) push(launch *graph.Launch, program *cache.Entry) {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.jobs = append(q.jobs, &job{Launch: launch, program: program, done: make(chan struct{})})
	q.changed.Signal()
}

// fence returns the point at which at most the given number of the present jobs remain.
func (q *queue) fence(remaining int) Fence {
	q.lock.Lock()
	defer q.lock.Unlock()
	if len(q.jobs) <= remaining {
		return nil
	}
	return q.jobs[len(q.jobs)-1-remaining].done
}

func (q *queue) takeError() (err error) {
	q.lock.Lock()
	defer q.lock.Unlock()
	err, q.firstErr = q.firstErr, nil
	return err
}

func (q *queue) next() *job {
	q.lock.Lock()
	defer q.lock.Unlock()
	for q.issued >= min(len(q.jobs), maxIssued) {
		q.changed.Wait()
	}
	q.issued++
	return q.jobs[q.issued-1]
}

func (q *queue) issue(j *job) (err error) {
	defer fault.Recover(&err)
	if j.Program == nil {
		return repad(q.hardware, j.Inputs[0], j.Outputs[0])
	}
	executable, err := j.program.Wait()
	if q.stopping.Load() {
		return errStopping
	}
	args := make([]pjrt.Buffer, len(j.Inputs), len(j.Inputs)+1)
	for i, input := range j.Inputs {
		if input.Err != nil {
			return input.Err
		}
		args[i] = input.Buffer
	}
	if err != nil {
		return classify(err)
	}
	if len(j.Numbers) > 0 {
		numbers, err := q.hardware.Upload(j.Numbers, hlo.Uint32.String(), []int{len(j.Numbers) / 4})
		if err != nil {
			return classify(err)
		}
		defer numbers.Destroy()
		args = append(args, numbers)
	}
	results, running, err := executable.Execute(q.hardware, args)
	if err != nil {
		return classify(err)
	}
	for i, output := range j.Outputs {
		output.Buffer = results[i]
	}
	if j.running = running; len(j.Checks) > 0 {
		j.verdict = results[len(j.Outputs)]
	}
	return nil
}

// settleCells ends the job's holds. If it was not issued, its outputs carry the reason to every use.
func (j *job) settleCells() {
	for _, output := range j.Outputs {
		output.Err = j.err
		output.Release()
	}
	for _, input := range j.Inputs {
		input.Release()
	}
}

func (j *job) await() (err error) {
	defer fault.Recover(&err)
	if j.Program == nil {
		return j.err
	}
	defer j.program.Release()
	defer j.verdict.Destroy()
	if j.err != nil {
		return j.err
	}
	if err := j.running.Await(); err != nil || len(j.Checks) == 0 {
		return classify(err)
	}
	verdict := make([]byte, 4)
	if err := j.verdict.Download(verdict, 0); err != nil {
		return classify(err)
	}
	if failed := int32(binary.LittleEndian.Uint32(verdict)); failed >= 0 {
		return &j.Checks[failed]
	}
	return nil
}

func (q *queue) retire(j *job, err error) {
	q.lock.Lock()
	defer q.lock.Unlock()
	if q.firstErr == nil && !errors.Is(err, errStopping) {
		q.firstErr = err
	}
	q.jobs, q.issued = slices.Delete(q.jobs, 0, 1), q.issued-1
	q.changed.Signal()
	close(j.done)
}

// classify gives a plugin's error its Python exception type.
func classify(err error) error {
	var status *pjrt.Error
	if errors.As(err, &status) && status.OutOfMemory {
		return fault.New(fault.OutOfMemory, "tpu is out of memory: %v", err)
	}
	return err
}
