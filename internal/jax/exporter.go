// Package jax has JAX export a kernel as StableHLO, in a Python process of its own.
//
// Programs are lowered in the background, at times under locks that the script's thread also takes. The script's own
// interpreter could deadlock there, and its settings for JAX would reach the kernels.
package jax

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
	"syscall"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/tpus"
)

// Each export needs an executable of its own, and a compiler keeps this many of those.
const maxModules = 512

// Request is all that an export is made from. Its encoding is both what the process is sent and the key of the result.
type Request struct {
	// Function names one in _torchtpu_jax/kernels.py, and Options holds the arguments that it takes by name.
	Function string `json:"function"`
	Platform string `json:"platform"`
	Chip     Chip   `json:"chip"`
	// KeepsFloat32 gives float32 matmuls all their passes.
	KeepsFloat32 bool           `json:"keeps_float32"`
	Arguments    []Array        `json:"arguments"`
	Options      map[string]any `json:"options"`
}

// Chip is the TPU that Pallas is to plan for.
type Chip struct {
	Kind string `json:"kind"`
	// Cores counts those that one device has.
	Cores int `json:"cores"`
}

func ChipOf(g *tpus.Generation) Chip { return Chip{g.Kind, g.Cores / g.Devices} }

// Array describes an argument.
type Array struct {
	DType string `json:"dtype"`
	Sizes []int  `json:"sizes"`
}

// ArraysOf describes values. JAX calls each dtype what PyTorch calls it.
func ArraysOf(values []hlo.Value) (arrays []Array) {
	for _, x := range values {
		arrays = append(arrays, Array{x.DType().TorchName(), x.Dims()})
	}
	return arrays
}

// Exporter starts its process at the first request. It is safe for concurrent use.
type Exporter struct {
	command []string

	lock    sync.Mutex
	modules memo.Table[string]
	process *process
}

var exporters sync.Map

// ExporterFor returns the one Exporter for a command, so that a compiler and a plan share a process.
func ExporterFor(command []string) *Exporter {
	e, _ := exporters.LoadOrStore(strings.Join(command, "\x00"), &Exporter{command: command, modules: memo.New[string](maxModules, nil)})
	return e.(*Exporter)
}

// Export returns the text of a module whose main function is the requested one. A failure is not remembered.
func (e *Exporter) Export(request Request) (string, error) {
	line, err := json.Marshal(request)
	if err != nil {
		return "", err
	}
	e.lock.Lock()
	defer e.lock.Unlock()
	if module, isKnown := e.modules.Get(line); isKnown {
		return module, nil
	}
	if e.process == nil {
		if e.process, err = start(e.command); err != nil {
			return "", fmt.Errorf("the process for JAX's kernels did not start: %w", err)
		}
	}
	answer, err := e.process.ask(line)
	if err != nil {
		e.process = nil
		return "", err
	}
	if answer.Error != "" {
		return "", fmt.Errorf("JAX could not export %s for %s: %s", request.Function, request.Platform, answer.Error)
	}
	e.modules.Put(line, answer.Module)
	return answer.Module, nil
}

// process ends by itself when its input is closed, and so when ours ends.
type process struct {
	*exec.Cmd
	requests io.Writer
	replies  *json.Decoder
	messages bytes.Buffer
}

type reply struct{ Module, Error string }

func start(command []string) (*process, error) {
	p := &process{Cmd: exec.Command(command[0], command[1:]...)}
	// In a group of its own, it outlives a Ctrl-C that the script catches.
	p.Stderr, p.SysProcAttr = &p.messages, &syscall.SysProcAttr{Setpgid: true}
	input, inputErr := p.StdinPipe()
	output, outputErr := p.StdoutPipe()
	if err := cmp.Or(inputErr, outputErr); err != nil {
		return nil, err
	}
	p.requests, p.replies = input, json.NewDecoder(output)
	if err := p.Start(); err != nil {
		return nil, err
	}
	return p, nil
}

// ask ends the process if it gives no reply, and returns the last line of its messages in the error.
func (p *process) ask(line []byte) (answer reply, err error) {
	if _, err = fmt.Fprintf(p.requests, "%s\n", line); err == nil {
		err = p.replies.Decode(&answer)
	}
	if err == nil {
		return answer, nil
	}
	_ = p.Process.Kill()
	_ = p.Wait()
	messages := strings.TrimSpace(p.messages.String())
	return answer, fmt.Errorf("the process for JAX's kernels gave no answer: %s", cmp.Or(messages[strings.LastIndex(messages, "\n")+1:], err.Error()))
}
