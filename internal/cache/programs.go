// Package cache owns compiled executables, in memory and on disk.
package cache

import (
	"runtime"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/pjrt"
)

// Programs keeps the most recently used executables. Callers of Get share one lock.
type Programs struct {
	entries memo.Table[*Entry]
	// compilers has one slot for each compilation that may run at once.
	compilers chan struct{}
	// unfinished holds every entry whose build may not have finished.
	unfinished []*Entry
	// Code sums that of the executables which have been built and not freed.
	Code atomic.Int64
}

// Built is the outcome of compiling or loading a program.
type Built struct {
	Executable *pjrt.Executable
	Err        error
	// Temporaries is the memory that a launch needs beside its inputs and outputs, in bytes. Code is what
	// the executable itself takes of the device's.
	Temporaries, Code int
	// CompileTime is zero for an executable that was loaded.
	CompileTime time.Duration
	// Finish, if set, runs once launches have been let go ahead.
	Finish func()
}

// Entry is an executable that may still be compiling.
type Entry struct {
	// CompileTime is in nanoseconds. It is zero until the compilation has ended, or if there was none.
	CompileTime atomic.Int64
	// Source is for callers of Get to note what the entry was built from.
	Source Key

	ready, finished   chan struct{}
	executable        *pjrt.Executable
	temporaries, code int
	owner             *Programs
	err               error
	// holders counts the cache, the compilation, and the launches that use the entry.
	holders atomic.Int32
}

// NewPrograms returns a cache of at most capacity executables.
func NewPrograms(capacity int) *Programs {
	return &Programs{
		entries:   memo.New(capacity, func(_ string, e *Entry) { e.Release() }),
		compilers: make(chan struct{}, runtime.GOMAXPROCS(0)),
	}
}

// Get returns the entry for key, which the caller must release. On a miss it starts build in the
// background. A build that has failed is tried again, since its cause may have been a passing one.
func (c *Programs) Get(key []byte, build func() Built) (entry *Entry, hit bool) {
	entry, hit = c.entries.Get(key)
	if hit && !entry.hasFailed() {
		entry.holders.Add(1)
		return entry, true
	}
	if hit {
		entry.Release()
	}
	entry = &Entry{owner: c, ready: make(chan struct{}), finished: make(chan struct{})}
	entry.holders.Store(3)
	c.entries.Put(key, entry)
	c.unfinished = append(c.Unfinished(), entry)
	go func() {
		c.compilers <- struct{}{}
		built := build()
		<-c.compilers
		entry.executable, entry.temporaries, entry.err = built.Executable, built.Temporaries, built.Err
		entry.code = built.Code
		c.Code.Add(int64(built.Code))
		entry.CompileTime.Store(int64(built.CompileTime))
		close(entry.ready)
		if built.Finish != nil {
			built.Finish()
		}
		entry.Release()
		close(entry.finished)
	}()
	return entry, false
}

// Unfinished returns the entries that are still being built or stored.
func (c *Programs) Unfinished() (entries []*Entry) {
	for _, entry := range c.unfinished {
		select {
		case <-entry.finished:
		default:
			entries = append(entries, entry)
		}
	}
	return entries
}

func (e *Entry) hasFailed() bool {
	select {
	case <-e.ready:
		return e.err != nil
	default:
		return false
	}
}

// Ready is closed once Wait would not block.
func (e *Entry) Ready() <-chan struct{} { return e.ready }

// Finished is closed once nothing more will be done to build or store the entry.
func (e *Entry) Finished() <-chan struct{} { return e.finished }

// Wait blocks until the compilation has ended.
func (e *Entry) Wait() (*pjrt.Executable, error) {
	<-e.ready
	return e.executable, e.err
}

// Temporaries may be called once the entry is ready.
func (e *Entry) Temporaries() int { return e.temporaries }

// Release drops one hold on the entry. The last one frees the executable.
func (e *Entry) Release() {
	if e.holders.Add(-1) == 0 && e.executable != nil {
		e.executable.Destroy()
		e.owner.Code.Add(-int64(e.code))
	}
}
