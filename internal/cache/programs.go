// Package cache owns compiled executables, and the bounded table that other packages memoise in.
package cache

import (
	"runtime"
	"sync/atomic"
	"time"

	"torchtpu-go/internal/pjrt"
)

// Programs keeps the most recently used executables. Callers of Get share one lock.
type Programs struct {
	entries Memo[*Entry]
	// compilers has one slot for each compilation that may run at once.
	compilers chan struct{}
}

// Entry is an executable that may still be compiling.
type Entry struct {
	// CompileTime is in nanoseconds, and zero until the compilation has ended.
	CompileTime atomic.Int64

	ready      chan struct{}
	executable *pjrt.Executable
	err        error
	// holders counts the cache, the compilation, and the launches that use the entry.
	holders atomic.Int32
}

// NewPrograms returns a cache of at most capacity executables.
func NewPrograms(capacity int) *Programs {
	return &Programs{
		entries:   NewMemo(capacity, func(_ string, e *Entry) { e.Release() }),
		compilers: make(chan struct{}, runtime.GOMAXPROCS(0)),
	}
}

// Get returns the entry for key, which the caller must release. On a miss it starts compile in the
// background.
func (c *Programs) Get(key []byte, compile func() (*pjrt.Executable, error)) (entry *Entry, hit bool) {
	if entry, hit = c.entries.Get(key); hit {
		entry.holders.Add(1)
		return entry, true
	}
	entry = &Entry{ready: make(chan struct{})}
	entry.holders.Store(3)
	c.entries.Put(key, entry)
	go func() {
		c.compilers <- struct{}{}
		start := time.Now()
		entry.executable, entry.err = compile()
		entry.CompileTime.Store(int64(time.Since(start)))
		<-c.compilers
		entry.Release()
		close(entry.ready)
	}()
	return entry, false
}

// Wait blocks until the compilation has ended.
func (e *Entry) Wait() (*pjrt.Executable, error) {
	<-e.ready
	return e.executable, e.err
}

// Release drops one hold on the entry. The last one frees the executable.
func (e *Entry) Release() {
	if e.holders.Add(-1) == 0 && e.executable != nil {
		e.executable.Destroy()
	}
}
