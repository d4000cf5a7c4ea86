package device

import (
	"errors"
	"strings"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/tape"
)

// execution is a launch that the plugin has begun.
type execution struct {
	running pjrt.Event
	// flags is held once. It has a buffer only if the launch has checks.
	flags tape.Cell
}

// execute gives a launch's outputs their buffers, and does not wait for them to be filled.
func (q *Queue) execute(launch *outcome.Launch, executable *pjrt.Executable) (*execution, error) {
	args := make([]pjrt.Buffer, len(launch.Inputs), len(launch.Inputs)+2)
	for i, input := range launch.Inputs {
		args[i] = input.Buffer
	}
	if len(launch.Numbers) > 0 {
		numbers, err := q.Hardware.Upload(launch.Numbers, hlo.Uint32.String(), []int{len(launch.Numbers) / 4})
		if err != nil {
			return nil, classify(err)
		}
		defer numbers.Destroy()
		args = append(args, numbers)
	}
	results, running, err := executable.Execute(q.Hardware, append(args, q.nan))
	if err != nil {
		return nil, classify(err)
	}
	launch.MarkTaken()
	for i, output := range launch.Outputs {
		output.Buffer = results[i]
	}
	e := &execution{running: running}
	if e.flags.Hold(); len(launch.MayFail) > 0 {
		e.flags.Buffer = results[len(launch.Outputs)]
	}
	return e, nil
}

func (e *execution) await() error { return classify(e.running.Await()) }

// readFlags fills flags, which has a byte for each check, once the launch has ended.
func (e *execution) readFlags(flags []byte) error { return classify(e.flags.Buffer.Download(flags, 1)) }

// classify gives a plugin's error its Python exception type. The CPU plugin has the wrong status for
// temporaries that it cannot allocate, and says so only in words.
func classify(err error) error {
	var status *pjrt.Error
	if errors.As(err, &status) && (status.OutOfMemory || strings.Contains(status.Message, "Out of memory")) {
		return fault.New(fault.OutOfMemory, "tpu is out of memory: %v", err)
	}
	return err
}
