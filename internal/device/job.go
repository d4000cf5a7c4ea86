package device

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// job is a launch on its way through a queue.
type job struct {
	*graph.Launch
	// program is nil for a job that the host does.
	program *cache.Entry
	done    chan struct{}
	// refusal is a reason not to launch that was known before the job was queued.
	refusal error
	// Issuing sets either err, or running and, if the launch has checks, the buffer of its verdict.
	err           error
	running       pjrt.Event
	verdictBuffer pjrt.Buffer
	verdict       []byte
	began, ended  time.Time
}

// mustFollow reports whether the job may be issued only once an earlier one has ended. The plugin does
// not order a job on the host after the launches that use its memory. And other ranks must not be sent
// what a failed check has made up, which is known only at the end.
func (j *job) mustFollow(earlier *job) bool {
	return j.program == nil || j.Collective != nil && (len(earlier.Checks) > 0 || earlier.HasFaultyInput())
}

func (q *queue) issue(j *job) (err error) {
	defer fault.Recover(&err)
	if j.Program == nil {
		return repad(q.hardware, j.Inputs[0], j.Outputs[0])
	}
	executable, err := q.prepare(j)
	if j.began = time.Now(); j.Collective != nil && !errors.Is(err, errStopping) {
		var key []byte
		if err == nil {
			key = j.Program.SharedKey(j.program != nil)
		}
		err = cmp.Or(err, j.Collective.Meet(key))
	}
	if err != nil {
		return err
	}
	if j.program == nil {
		return exchangeOnHost(q.hardware, j.Launch)
	}
	return j.execute(q.hardware, executable, q.nan)
}

// prepare waits for the executable, and returns the first reason not to launch it.
func (q *queue) prepare(j *job) (executable *pjrt.Executable, err error) {
	if j.program != nil {
		executable, err = j.program.Wait()
	}
	if q.stopping.Load() {
		return nil, errStopping
	}
	if stuck := q.stuck.Load(); stuck != nil {
		return nil, *stuck
	}
	for _, input := range j.Inputs {
		if input.Err != nil {
			return nil, input.Err
		}
		if j.Collective != nil && input.Fault != nil {
			return nil, refusal(input.Fault)
		}
	}
	return executable, cmp.Or(j.refusal, classify(err))
}

func (j *job) execute(hardware pjrt.Device, executable *pjrt.Executable, nan pjrt.Buffer) error {
	args := make([]pjrt.Buffer, len(j.Inputs), len(j.Inputs)+2)
	for i, input := range j.Inputs {
		args[i] = input.Buffer
	}
	if len(j.Numbers) > 0 {
		numbers, err := hardware.Upload(j.Numbers, hlo.Uint32.String(), []int{len(j.Numbers) / 4})
		if err != nil {
			return classify(err)
		}
		defer numbers.Destroy()
		args = append(args, numbers)
	}
	results, running, err := executable.Execute(hardware, append(args, nan))
	if err != nil {
		return classify(err)
	}
	for i, output := range j.Outputs {
		output.Buffer = results[i]
	}
	if j.running = running; len(j.Checks) > 0 {
		j.verdictBuffer = results[len(j.Outputs)]
	}
	return nil
}

// exchangeOnHost runs a collective on the CPU plugin's own memory, in place if its input is donated.
func exchangeOnHost(hardware pjrt.Device, launch *graph.Launch) error {
	from, to := launch.Inputs[0], launch.Outputs[0]
	input, err := from.Buffer.HostMemory(from.Type.Bytes())
	if err != nil {
		return classify(err)
	}
	if launch.Program.Donates() {
		// The earlier launches that read the input have ended: see queue.next.
		to.Buffer, from.Buffer = from.Buffer, pjrt.Buffer{}
		return launch.Collective.Run(input, input)
	}
	if to.Buffer, err = hardware.Allocate(to.Type.DType.String(), to.Type.Dims); err != nil {
		return classify(err)
	}
	output, err := to.Buffer.HostMemory(to.Type.Bytes())
	if err != nil {
		return classify(err)
	}
	return launch.Collective.Run(input, output)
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

func (q *queue) await(j *job) (err error) {
	defer fault.Recover(&err)
	if j.program == nil {
		return j.err
	}
	if j.err == nil && (j.Collective != nil || q.stuck.Load() != nil) {
		return q.awaitWithin(j)
	}
	return j.await()
}

// awaitWithin gives up on a collective that a rank has left halfway. Nothing can run after it.
func (q *queue) awaitWithin(j *job) error {
	if stuck := q.stuck.Load(); stuck != nil {
		return *stuck
	}
	ended := make(chan error, 1)
	go func() { ended <- j.await() }()
	select {
	case err := <-ended:
		return err
	case <-time.After(j.Collective.Timeout()):
		err := j.Collective.Failed(fmt.Errorf("it did not end within %v, so a rank may have died", j.Collective.Timeout()))
		q.stuck.Store(&err)
		return err
	}
}

func (j *job) await() error {
	defer j.program.Release()
	defer j.verdictBuffer.Destroy()
	if j.err != nil {
		return j.err
	}
	if err := j.running.Await(); err != nil || len(j.Checks) == 0 {
		return classify(err)
	}
	j.verdict = make([]byte, len(j.Checks))
	return classify(j.verdictBuffer.Download(j.verdict, 1))
}

// classify gives a plugin's error its Python exception type.
func classify(err error) error {
	var status *pjrt.Error
	if errors.As(err, &status) && status.OutOfMemory {
		return fault.New(fault.OutOfMemory, "tpu is out of memory: %v", err)
	}
	return err
}
