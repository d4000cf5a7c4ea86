package device

import (
	"errors"
	"strings"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
)

// execution is a launch that the plugin has begun.
type execution struct {
	running pjrt.Event
	// verdict is the last result of a launch with checks, and has a byte for each of them.
	verdict pjrt.Buffer
}

// execute gives a launch's outputs their buffers, and does not wait for them to be filled.
func (q *queue) execute(launch *graph.Launch, executable *pjrt.Executable) (*execution, error) {
	args := make([]pjrt.Buffer, len(launch.Inputs), len(launch.Inputs)+2)
	for i, input := range launch.Inputs {
		args[i] = input.Buffer
	}
	if len(launch.Numbers) > 0 {
		numbers, err := q.hardware.Upload(launch.Numbers, hlo.Uint32.String(), []int{len(launch.Numbers) / 4})
		if err != nil {
			return nil, classify(err)
		}
		defer numbers.Destroy()
		args = append(args, numbers)
	}
	results, running, err := executable.Execute(q.hardware, append(args, q.nan))
	if err != nil {
		return nil, classify(err)
	}
	launch.MarkTaken()
	for i, output := range launch.Outputs {
		output.Buffer = results[i]
	}
	e := &execution{running: running}
	if len(launch.MayFail) > 0 {
		e.verdict = results[len(launch.Outputs)]
	}
	return e, nil
}

func (e *execution) await() error { return classify(e.running.Await()) }

// classify gives a plugin's error its Python exception type. The CPU plugin has the wrong status for
// temporaries that it cannot allocate, and says so only in words.
func classify(err error) error {
	var status *pjrt.Error
	if errors.As(err, &status) && (status.OutOfMemory || strings.Contains(status.Message, "Out of memory")) {
		return fault.New(fault.OutOfMemory, "tpu is out of memory: %v", err)
	}
	return err
}
