package device

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/pjrt"
)

// compiler turns programs into executables, by way of the cache on disk. It needs no lock.
type compiler struct {
	client   *pjrt.Client
	target   graph.Target
	counters *Counters
	timeline *Timeline
	stopping *atomic.Bool
	// disk is nil if the cache is off. identity stands for all but the program that a key covers.
	disk     *cache.Disk
	identity func() string
	// warn reports the first fault of the disk.
	warn     func(string)
	warnOnce sync.Once
}

var errStopping = errors.New("the process is exiting")

func (c *compiler) diskFailed(err error) {
	c.warnOnce.Do(func() {
		c.warn(fmt.Sprintf("tpu's compilation cache is not kept, so later runs will compile again: %v", err))
	})
}

func (c *compiler) build(program *graph.Program, results int) (built cache.Built) {
	defer fault.Recover(&built.Err)
	if c.stopping.Load() {
		return cache.Built{Err: errStopping}
	}
	defer func(start time.Time) {
		if built.CompileTime > 0 {
			c.timeline.add("compile", program, start)
		} else {
			c.timeline.add("load", program, start)
		}
	}(time.Now())
	text, err := program.Module(c.target)
	if err != nil {
		return cache.Built{Err: err}
	}
	options := CompileOptions(c.client.Platform, program.Options, program.Devices())
	// An executable is bound to its devices, and each process of a job would load it for its own.
	if c.disk == nil || options.Devices != nil {
		return c.compile(text, results, options)
	}
	key := cache.NewKey("executable", c.identity(), fmt.Sprint(options), text)
	if executable := c.load(key, results); executable != nil {
		return cache.Built{Executable: executable}
	}
	release := c.disk.Claim(key, c.stopping.Load)
	if executable := c.load(key, results); executable != nil {
		return cache.Built{Executable: executable, Finish: release}
	}
	built = c.compile(text, results, options)
	executable := built.Executable
	built.Finish = func() {
		defer release()
		if executable != nil {
			c.store(key, executable)
		}
	}
	return built
}

func (c *compiler) compile(text string, results int, options pjrt.CompileOptions) cache.Built {
	if c.stopping.Load() {
		return cache.Built{Err: errStopping}
	}
	start := time.Now()
	executable, err := c.client.Compile(text, results, options)
	if err != nil {
		err = fmt.Errorf("XLA could not compile a program: %w", err)
	}
	elapsed := time.Since(start)
	c.counters.compiles.Add(1)
	c.counters.compileTime.Add(int64(elapsed))
	return cache.Built{Executable: executable, Err: err, CompileTime: elapsed}
}

func (c *compiler) load(key cache.Key, results int) *pjrt.Executable {
	payload := c.disk.Load(key)
	if payload == nil {
		return nil
	}
	executable, err := c.client.Deserialize(payload, results)
	if err == nil {
		c.counters.cacheHits.Add(1)
	}
	return executable
}

func (c *compiler) store(key cache.Key, executable *pjrt.Executable) {
	payload, err := executable.Serialize()
	if err == nil {
		err = c.disk.Store(key, payload)
	}
	if err != nil {
		c.diskFailed(err)
	}
}

// LoadGraph returns what StoreGraph was given under a name in any process, or nil.
func (c *compiler) LoadGraph(name string) []byte {
	if c.disk == nil {
		return nil
	}
	return c.disk.Load(cache.NewKey("graph", c.identity(), name))
}

// StoreGraph keeps the work that Python did to capture a graph.
func (c *compiler) StoreGraph(name string, payload []byte) {
	if c.disk == nil {
		return
	}
	if err := c.disk.Store(cache.NewKey("graph", c.identity(), name), payload); err != nil {
		c.diskFailed(err)
	}
}
