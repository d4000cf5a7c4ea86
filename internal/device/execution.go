package device

import (
	"errors"
	"strings"
	"sync"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/tape"
)

// execution is a launch that the plugin has begun.
type execution struct {
	running pjrt.Event
	// flags is held once. It has a buffer only if the launch has checks.
	flags tape.Cell
	// parts holds the flags of each part of a merged launch.
	parts []execution
}

// maxNumbers is enough for the launches of a step, and is not tuned.
const maxNumbers = 256

// numbers keeps the latest that have been uploaded. Equal layers pass the same ones, and most launches pass what they did a step ago.
type numbers struct {
	lock  sync.Mutex
	cells memo.Table[*tape.Cell]
}

// uploaded returns a hold on a cell with some words.
func (n *numbers) uploaded(hardware pjrt.Device, words []byte) (_ *tape.Cell, err error) {
	n.lock.Lock()
	defer n.lock.Unlock()
	c, known := n.cells.Get(words)
	if !known {
		c = new(tape.Cell).Hold()
		if c.Buffer, err = hardware.Upload(words, hlo.Uint32.String(), []int{len(words) / 4}); err != nil {
			return nil, classify(err)
		}
		n.cells.Put(words, c)
	}
	return c.Hold(), nil
}

// execute gives a launch's outputs their buffers, and does not wait for them to be filled.
func (q *Queue) execute(launch *outcome.Launch, executable *pjrt.Executable) (*execution, error) {
	args := make([]pjrt.Buffer, len(launch.Inputs), len(launch.Inputs)+2)
	for i, input := range launch.Inputs {
		args[i] = input.Buffer
	}
	if len(launch.Numbers) > 0 {
		numbers, err := q.numbers.uploaded(q.Hardware, launch.Numbers)
		if err != nil {
			return nil, err
		}
		defer numbers.Release()
		args = append(args, numbers.Buffer)
	}
	results, running, err := executable.Execute(q.Hardware, append(args, q.nan))
	if err != nil {
		return nil, classify(err)
	}
	launch.MarkTaken()
	for i, output := range launch.Outputs {
		output.Buffer = results[i]
	}
	e, flags := &execution{running: running, parts: make([]execution, len(launch.Parts))}, results[len(launch.Outputs):]
	flags = e.takeFlags(launch, flags)
	for i, part := range launch.Parts {
		flags = e.parts[i].takeFlags(part, flags)
	}
	return e, nil
}

func (e *execution) takeFlags(launch *outcome.Launch, buffers []pjrt.Buffer) (rest []pjrt.Buffer) {
	if e.flags.Hold(); len(launch.MayFail) > 0 {
		e.flags.Buffer, buffers = buffers[0], buffers[1:]
	}
	return buffers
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
