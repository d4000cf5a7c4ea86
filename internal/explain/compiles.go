package explain

import (
	"fmt"
	"slices"
	"strings"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
)

const (
	maxKnown = 512
	// A step that compiles adds compileScore, and one that only reuses programs takes one off. So a
	// loop is reported after sixteen compiling steps in a row, and never if one in five or fewer compile.
	compileScore = 4
	warningScore = 16 * compileScore
)

// Compiles remembers what has been compiled.
type Compiles struct {
	compiled []*program.Program
	// loops is keyed by the names of ops, and byProgram by the digest of a program.
	loops, byProgram memo.Table[*loop]
	hasWarned        bool
}

// loop follows the programs that are made of one set of ops, whatever their sizes and arguments.
type loop struct {
	score, step int
	// compiled says that the last step did.
	compiled bool
}

func NewCompiles() *Compiles {
	return &Compiles{loops: memo.New[*loop](maxKnown, nil), byProgram: memo.New[*loop](maxKnown, nil)}
}

// Add notes a launch in the given step. Once in a process, it returns a warning.
func (c *Compiles) Add(launch *outcome.Launch, compiles bool, step int) (warning string) {
	l := c.loopOf(launch.Program)
	if l.step != step {
		if !l.compiled {
			l.score = max(l.score-1, 0)
		}
		l.step, l.compiled = step, false
	}
	if !compiles {
		return ""
	}
	if !l.compiled {
		l.score, l.compiled = l.score+compileScore, true
	}
	if l.score >= warningScore && !c.hasWarned {
		_, cause := c.Cause(launch)
		c.hasWarned, warning = true, fmt.Sprintf("A loop on tpu keeps compiling, which is slow (last cause: %s). "+
			"Run a few iterations within `with torch.tpu.explain() as report:`, and print the report to see the lines.", cause)+fault.See("a-loop-keeps-compiling")
	}
	c.remember(launch.Exact)
	return warning
}

func (c *Compiles) remember(p *program.Program) {
	c.compiled = append(c.compiled[max(len(c.compiled)+1-maxKnown, 0):], p)
}

func (c *Compiles) loopOf(p *program.Program) *loop {
	digest := p.Digest()
	l, known := c.byProgram.Get(digest[:])
	if known {
		return l
	}
	names := make([]string, len(p.Kernels))
	for i, kernel := range p.Kernels {
		names[i] = kernel.Name
	}
	slices.Sort(names)
	key := []byte(strings.Join(slices.Compact(names), " "))
	l, known = c.loops.Get(key)
	if !known {
		l = &loop{}
		c.loops.Put(key, l)
	}
	c.byProgram.Put(digest[:], l)
	return l
}
