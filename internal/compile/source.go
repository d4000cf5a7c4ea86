// Package compile is the one way from a program to an executable. It runs a target's passes, renders
// the text, and then finds the executable in memory or on disk, or has the plugin compile it.
package compile

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/tpus"
)

// Source is all that a plugin is given to compile.
type Source struct {
	Text    string
	Options pjrt.CompileOptions
	// results follows from the text.
	results int
}

// Lower turns a program into the source for a target. It needs no plugin. If it verifies, it checks the
// IR before the first pass and after each.
func Lower(p *program.Program, t target.Target, verifies bool) (_ Source, err error) {
	defer fault.Recover(&err)
	f := p.Func()
	if verifies {
		requireSound(f, f, "inlining the kernels")
	}
	for _, pass := range t.Passes {
		before := f
		f = pass.Run(t, f)
		if verifies {
			requireSound(f, before, fmt.Sprintf("the pass %q", pass.Name))
		}
	}
	// Quick code counts on Python to set the pace, and no Python runs within a compiled or captured graph.
	if slices.ContainsFunc(p.Kernels, func(k *kernel.Kernel) bool { return k.IsLarge }) {
		t = t.AtFullEffort()
	} else if p.IsMerged() {
		t = t.AtSteadyEffort()
	}
	text, err := f.Module(p.Donated())
	options := Options(t.FlagsFor(f), p.Options, p.Devices())
	options.TuplesArguments = t.MostArguments > 0 && len(f.Params()) > t.MostArguments
	return Source{text, options, len(f.Results())}, err
}

func requireSound(f, before *hlo.Func, cause string) {
	if err := f.Verify(); err != nil {
		panic(fmt.Sprintf("after %s, %v", cause, err))
	}
	params, kept := f.Params(), before.Params()
	if len(params) < len(kept) || !slices.EqualFunc(params[:len(kept)], kept, hlo.Type.Equal) ||
		!slices.EqualFunc(f.Results(), before.Results(), hlo.Type.Equal) {
		panic(fmt.Sprintf("after %s, the program has other parameters or results", cause))
	}
}

// Options returns the options for a target's flags, with the user's on top. devices is set for a program with collectives.
func Options(flags map[string]any, users map[string]string, devices []int) pjrt.CompileOptions {
	return pjrt.CompileOptions{Flags: target.Overridden(flags, users), Devices: devices}
}

// key hashes the very bytes that cross to the plugin, with whatever else is given.
func (s Source) key(others ...string) cache.Key {
	return cache.NewKey(append([]string{s.Text, string(s.Options.Encode(true))}, others...)...)
}

// ForTopology compiles for TPUs that are not there, such as "v6e:1x1". The result can be weighed, but not run.
func ForTopology(libtpu *pjrt.Plugin, name string, s Source) (pjrt.Compiled, error) {
	topology, err := libtpu.NewTopology(name, tpus.TopologyOptions(name))
	if err != nil {
		return pjrt.Compiled{}, fmt.Errorf("libtpu does not know the topology %q (%w): name one such as v6e:1x1 or v5p:2x2x1", name, err)
	}
	defer topology.Destroy()
	compiled, err := topology.Compile(s.Text, s.Options)
	if err != nil {
		return pjrt.Compiled{}, fmt.Errorf("libtpu could not compile a program for %s: %w", name, err)
	}
	return compiled, nil
}
