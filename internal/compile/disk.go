package compile

import (
	"cmp"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/optimized"
	"torchtpu-go/internal/pjrt"
)

// loadOrCompile compiles only if no process has stored the executable, or is about to.
func (c *Compiler) loadOrCompile(s Source) cache.Built {
	key := s.key("executable", c.identity())
	if built := c.load(key, s); built.Executable != nil {
		return built
	}
	release := c.disk.Claim(key, c.IsStopping, c.announceWait)
	if built := c.load(key, s); built.Executable != nil {
		built.Finish = release
		return built
	}
	built := c.compile(s)
	if built.Err != nil {
		built.Finish = release
		return built
	}
	// This cannot wait with the writing, since the CPU plugin refuses to serialise a sort that has run.
	payload, err := built.Executable.Serialize()
	built.Finish = func() {
		defer release()
		if err == nil {
			err = c.disk.Store(key, payload)
		}
		if err != nil {
			c.diskFailed(err)
		}
	}
	return built
}

// load gives no executable for an entry that is absent or cannot be loaded.
func (c *Compiler) load(key cache.Key, s Source) cache.Built {
	payload := c.disk.Load(key)
	if payload == nil {
		return cache.Built{}
	}
	executable, err := c.client.Deserialize(payload, s.results)
	if err != nil {
		c.loadFailed(err)
		return cache.Built{}
	}
	c.DiskHits.Add(1)
	if c.Verifies && !c.Target.CompilesByTiming {
		err = c.verify(executable, s)
	}
	return cache.Built{Executable: executable, Err: err}
}

// verify compiles a program that was loaded, and compares what the compiler made of the two.
func (c *Compiler) verify(loaded *pjrt.Executable, s Source) error {
	fresh, err := c.client.Compile(s.Text, s.results, s.Options)
	if err != nil {
		return err
	}
	defer fresh.Destroy()
	want, wantErr := fresh.Optimized()
	have, haveErr := loaded.Optimized()
	if err := cmp.Or(wantErr, haveErr); err != nil {
		return err
	}
	if !optimized.Same(have, want) {
		return fault.Stale("executable on disk")
	}
	return nil
}

// LoadGraph returns what StoreGraph was given under a name in any process, or nil.
func (c *Compiler) LoadGraph(name string) []byte {
	if c.disk == nil {
		return nil
	}
	return c.disk.Load(cache.NewKey("graph", c.identity(), name))
}

// StoreGraph keeps the work that Python did to trace a graph.
func (c *Compiler) StoreGraph(name string, payload []byte) {
	if c.disk == nil {
		return
	}
	if err := c.disk.Store(cache.NewKey("graph", c.identity(), name), payload); err != nil {
		c.diskFailed(err)
	}
}
