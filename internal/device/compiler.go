package device

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/optimized"
	"torchtpu-go/internal/pjrt"
)

// compiler turns programs into executables, by way of the cache on disk. It needs no lock.
type compiler struct {
	client   *pjrt.Client
	target   graph.Target
	counters *Counters
	timeline *Timeline
	stopping *atomic.Bool
	verifies bool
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

// source is all that the plugin is given to compile.
type source struct {
	text    string
	options pjrt.CompileOptions
	results int
}

func (c *compiler) sourceOf(launch *graph.Launch) (source, error) {
	p := launch.Program
	text, err := p.Module(c.target)
	return source{text, CompileOptions(c.client.Platform, p.Options, p.Devices()), len(launch.Outputs) + min(len(launch.Checks), 1)}, err
}

// parts returns the very bytes that cross to the plugin. The number of results follows from the text.
func (s source) parts() []string { return []string{s.text, string(s.options.Encode(true))} }

func (c *compiler) build(launch *graph.Launch) (built cache.Built) {
	defer fault.Recover(&built.Err)
	program := launch.Program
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
	s, err := c.sourceOf(launch)
	if err != nil {
		return cache.Built{Err: err}
	}
	// An executable is bound to its devices, and each process of a job would load it for its own.
	if c.disk == nil || s.options.Devices != nil {
		return c.compile(s)
	}
	key := cache.NewKey(append(s.parts(), "executable", c.identity())...)
	if built = c.load(key, s); built.Executable != nil {
		return built
	}
	release := c.disk.Claim(key, c.stopping.Load)
	if built = c.load(key, s); built.Executable != nil {
		built.Finish = release
		return built
	}
	built = c.compile(s)
	executable := built.Executable
	built.Finish = func() {
		defer release()
		if executable != nil {
			c.store(key, executable)
		}
	}
	return built
}

func (c *compiler) compile(s source) cache.Built {
	if c.stopping.Load() {
		return cache.Built{Err: errStopping}
	}
	start := time.Now()
	executable, err := c.client.Compile(s.text, s.results, s.options)
	if err != nil {
		err = fmt.Errorf("XLA could not compile a program: %w", err)
	}
	elapsed := time.Since(start)
	c.counters.compiles.Add(1)
	c.counters.compileTime.Add(int64(elapsed))
	return cache.Built{Executable: executable, Err: err, CompileTime: elapsed}
}

// load gives no executable for an entry that is absent or cannot be loaded.
func (c *compiler) load(key cache.Key, s source) (built cache.Built) {
	payload := c.disk.Load(key)
	if payload == nil {
		return built
	}
	if built.Executable, _ = c.client.Deserialize(payload, s.results); built.Executable == nil {
		return built
	}
	// The GPU's compiler chooses kernels by timing them, so two of its results need not agree.
	if c.counters.cacheHits.Add(1); c.verifies && c.client.Platform != "cuda" {
		built.Err = c.verify(built.Executable, s)
	}
	return built
}

// verify compiles a program that was loaded, and compares what the compiler made of the two.
func (c *compiler) verify(loaded *pjrt.Executable, s source) error {
	fresh, err := c.client.Compile(s.text, s.results, s.options)
	if err != nil {
		return err
	}
	defer fresh.Destroy()
	want, err := fresh.Optimized()
	have, other := loaded.Optimized()
	if err = cmp.Or(err, other); err == nil && !optimized.Same(have, want) {
		return fault.Stale("executable on disk")
	}
	return err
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

// CompileOptions returns the options for a platform, as its plugin names it, with the user's on top.
func CompileOptions(platform string, users map[string]string, devices []int) pjrt.CompileOptions {
	// PyTorch rounds after every op. By default XLA skips a round trip through a narrow float.
	flags := map[string]any{"xla_allow_excess_precision": false}
	if platform == "cpu" {
		// With XNNPACK, some launches of a matrix product give wrong values.
		flags["xla_cpu_use_xnnpack"] = false
		// The fast maximum and minimum lose NaN.
		flags["xla_cpu_enable_fast_min_max"] = false
		// A matrix times a vector reads memory faster with AVX-512, where there is one.
		flags["xla_cpu_prefer_vector_width"] = 512
	}
	for name, value := range users {
		// XLA reads numbers and the names of enums from text, but not bools.
		if flags[name] = value; strings.EqualFold(value, "true") || strings.EqualFold(value, "false") {
			flags[name] = strings.EqualFold(value, "true")
		}
	}
	return pjrt.CompileOptions{Flags: flags, Devices: devices}
}
