package compile

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/platforms"
)

// Each executable for the CPU takes many memory mappings, of which Linux allows a process 65,530.
const maxPrograms = 512

// ErrStopping is the outcome of work that was dropped at exit.
var ErrStopping = errors.New("the process is exiting")

// Compiler makes the executables of one client. It is safe for concurrent use.
type Compiler struct {
	Settings
	Target target.Target
	// OnBuilt is told of each "compile" and each "load", when it ends.
	OnBuilt func(action string, p *program.Program, start time.Time)
	// These count calls into the plugin's compiler, their time in nanoseconds, and loads from the disk.
	Compiles, CompileTime, DiskHits atomic.Int64

	client *pjrt.Client
	// jobDevices counts those of all the job's processes.
	jobDevices int
	stopping   atomic.Bool
	// identity stands for all but the source that a key on disk covers.
	identity func() string
	// diskFailed reports the first fault of the disk.
	diskFailed, loadFailed, memoryFailed, kernelFailed func(error)
	// announceWait reports the first long wait for another process.
	announceWait func()

	lock     sync.Mutex
	programs *cache.Programs
}

// New returns the compiler for a client that has started. warn may be called from any goroutine, once for each cause.
func New(machine host.Host, client *pjrt.Client, settings Settings, warn func(string)) *Compiler {
	c := &Compiler{
		Settings: settings, Target: settings.Apply(platforms.TargetOf(client.Platform), machine.Chip()), OnBuilt: func(string, *program.Program, time.Time) {},
		client: client, jobDevices: max(len(client.Devices), machine.World.Size), programs: cache.NewPrograms(maxPrograms),
	}
	if load := c.Target.LoadLibrary; load != nil {
		var err error
		if c.Target, err = load(c.Target, target.Machine{Plugin: client.Plugin(), OneDNN: machine.OneDNN, LAPACK: machine.LAPACK, Threads: machine.Threads}); err != nil {
			warn(fmt.Sprintf("tpu's matmuls and convolutions will be slower, since %v", err))
		}
	}
	if folder := machine.CUDAToolkit(); c.Target.ToolkitFlag != "" && folder != "" {
		c.Target.Flags = target.Overridden(c.Target.Flags, map[string]string{c.Target.ToolkitFlag: folder})
	}
	warningOnce := func(consequence string) func(error) {
		var once sync.Once
		return func(err error) { once.Do(func() { warn(fmt.Sprintf("%s: %v", consequence, err)) }) }
	}
	c.diskFailed = warningOnce("tpu's compilation cache is not kept, so later runs will compile again")
	c.loadFailed = warningOnce("a program in tpu's compilation cache did not load, so it is compiled again")
	c.kernelFailed = warningOnce("one of JAX's kernels was refused, so tpu runs a slower one in its place")
	c.memoryFailed = warningOnce("the backend did not say what memory a program needs, so its temporaries are not counted")
	if c.disk == nil {
		return c
	}
	if err := c.disk.Open(); err != nil {
		c.diskFailed(err)
		c.disk = nil
		return c
	}
	// A warning would reach the script only when the wait is over.
	c.announceWait = sync.OnceFunc(func() {
		fmt.Fprintf(os.Stderr, "torchtpu: waiting for another process that is compiling the same program into %s\n", c.disk.Folder)
	})
	// The identity may take a checksum of the whole plugin, so it is begun at once.
	c.identity = sync.OnceValue(machine.Identity(client, c.Target.IsOnHost, c.disk))
	go c.identity()
	return c
}

// Get returns the entry for a program's executable, and whether it is only now being built, in the
// background. The caller must release the entry, even with an error, which only verifying can give.
func (c *Compiler) Get(p *program.Program) (entry *cache.Entry, isNew bool, err error) {
	c.lock.Lock()
	defer c.lock.Unlock()
	entry, hit := c.programs.Get(p.Key(), func() cache.Built { return c.build(p) })
	if !hit {
		c.progress.queue()
	}
	if !c.Verifies {
		return entry, !hit, nil
	}
	// Whether JAX exports a kernel is for the build to find out.
	s, err := Lower(p, c.Target.WithoutJAX(), false)
	if !hit {
		entry.Source = s.key()
	} else if entry.Source != s.key() {
		err = fault.Stale("executable for %v", p.Ops())
	}
	return entry, !hit, err
}

// Building returns the entries that are still being compiled, loaded or stored.
func (c *Compiler) Building() []*cache.Entry {
	c.lock.Lock()
	defer c.lock.Unlock()
	return c.programs.Unfinished()
}

// CodeBytes returns the device memory that executables take. It waits for those that are being built, so that timing has no say.
func (c *Compiler) CodeBytes() int {
	for _, entry := range c.Building() {
		<-entry.Ready()
	}
	return int(c.programs.Code.Load())
}

// Stop makes the builds that have not begun fail with ErrStopping.
func (c *Compiler) Stop() {
	c.stopping.Store(true)
	c.progress.stop()
}

func (c *Compiler) IsStopping() bool { return c.stopping.Load() }

func (c *Compiler) build(p *program.Program) (built cache.Built) {
	defer c.progress.finish()
	defer fault.Recover(&built.Err)
	if c.IsStopping() {
		return cache.Built{Err: ErrStopping}
	}
	start := time.Now()
	if built = c.buildFor(p, c.Target); built.Err != nil && c.holdsJAXKernels(p) {
		refused := built
		if refused.Finish != nil {
			refused.Finish()
		}
		if built = c.buildFor(p, c.Target.WithoutJAX()); built.Err == nil {
			c.kernelFailed(refused.Err)
		}
	}
	if built.Err == nil {
		// A plugin that does not say is trusted to fail by itself.
		memory, err := built.Executable.Memory()
		if err != nil {
			c.memoryFailed(err)
		}
		if built.Temporaries = memory.Temporaries; !c.Target.IsOnHost {
			built.Code = memory.Code
		}
	}
	if built.CompileTime > 0 {
		c.OnBuilt("compile", p, start)
	} else {
		c.OnBuilt("load", p, start)
	}
	return built
}

// holdsJAXKernels also reports true if one of them could not be exported.
func (c *Compiler) holdsJAXKernels(p *program.Program) bool {
	if c.Target.JAXKernels == nil {
		return false
	}
	with, _ := Lower(p, c.Target, false)
	without, _ := Lower(p, c.Target.WithoutJAX(), false)
	return with.Text != without.Text
}

func (c *Compiler) buildFor(p *program.Program, t target.Target) cache.Built {
	s, err := Lower(p, t, c.Verifies)
	if err != nil {
		return cache.Built{Err: err}
	}
	if t.NamesDevice && p.Devices() == nil && c.jobDevices > 1 && len(c.client.Devices) == 1 {
		s.Options.Devices = []int{c.client.Devices[0].ID}
	}
	// libtpu halts a core if it loads a program for a group of chips that leaves out the slice's first.
	if isForSubgroup := p.Devices() != nil && len(p.Devices()) < c.jobDevices; c.disk == nil || isForSubgroup {
		return c.compile(s)
	}
	return c.loadOrCompile(s)
}

func (c *Compiler) compile(s Source) cache.Built {
	if c.IsStopping() {
		return cache.Built{Err: ErrStopping}
	}
	start := time.Now()
	executable, err := c.client.Compile(s.Text, s.results, s.Options)
	if err != nil {
		err = fmt.Errorf("XLA could not compile a program: %w\n%s", err, fault.See("a-program-does-not-compile")[1:])
	}
	pjrt.TrimHeap()
	elapsed := time.Since(start)
	c.Compiles.Add(1)
	c.CompileTime.Add(int64(elapsed))
	return cache.Built{Executable: executable, Err: err, CompileTime: elapsed}
}
