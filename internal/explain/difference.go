package explain

import (
	"fmt"
	"slices"
	"strings"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
)

// Cause says how a launch's program differs from the nearest that was compiled before, and at which site.
func (c *Compiles) Cause(launch *outcome.Launch) (site int, cause string) {
	p := launch.Exact
	position, cause := difference(p, c.nearest(p))
	if launch.Note != "" {
		cause += "; " + launch.Note
	}
	// Work that was recorded before the block began has no site.
	for _, site := range launch.Sites[position:] {
		if site != 0 {
			return int(site), cause
		}
	}
	return 0, cause
}

// nearest returns the known program that begins and ends with most of p's ops, and among those with most of
// its kernels. It returns nil if none has even half of the ops.
func (c *Compiles) nearest(p *program.Program) (best *program.Program) {
	most := []int{(len(p.Kernels) + 1) / 2}
	for _, known := range c.compiled {
		ops, kernels := sharedOps(p, known), 0
		for i := range ops {
			if p.Kernels[i].Equal(known.Kernels[i]) {
				kernels++
			}
		}
		if likeness := []int{ops + sharedEnd(p.Kernels[ops:], known.Kernels[ops:]), ops - len(known.Kernels), kernels}; slices.Compare(likeness, most) >= 0 {
			best, most = known, likeness
		}
	}
	return best
}

func sharedOps(a, b *program.Program) (count int) {
	for count < min(len(a.Kernels), len(b.Kernels)) && a.Kernels[count].Name == b.Kernels[count].Name {
		count++
	}
	return count
}

func sharedEnd(a, b []*kernel.Kernel) (count int) {
	for count < min(len(a), len(b)) && a[len(a)-1-count].Name == b[len(b)-1-count].Name {
		count++
	}
	return count
}

func difference(p, known *program.Program) (position int, cause string) {
	if known == nil {
		return 0, "first run of " + listed(p.Kernels)
	}
	switch shared := sharedOps(p, known); {
	case shared < min(len(p.Kernels), len(known.Kernels)):
		return shared, fmt.Sprintf("it runs %s where a known program runs %s", p.Kernels[shared].Name, known.Kernels[shared].Name)
	case shared < len(p.Kernels):
		return shared, "it goes on after a known program's end, with " + listed(p.Kernels[shared:])
	case shared < len(known.Kernels):
		return shared - 1, "it ends where a known program goes on, with " + listed(known.Kernels[shared:])
	}
	for position, kernel := range p.Kernels {
		if !kernel.Equal(known.Kernels[position]) {
			return position, kernelDifference(kernel, known.Kernels[position])
		}
	}
	if p.Digest() != known.Digest() {
		return len(p.Kernels) - 1, "it has a known program's ops, but passes or keeps other tensors"
	}
	return len(p.Kernels) - 1, "it has a known program's ops and sizes, with other padding or other updates in place"
}

func kernelDifference(kernel, known *kernel.Kernel) string {
	now, before := operandsOf(kernel), operandsOf(known)
	if len(now) != len(before) {
		return fmt.Sprintf("the number of tensors for %s changed from %d to %d", kernel.Name, len(before), len(now))
	}
	for i, t := range now {
		if !t.Equal(before[i]) {
			return fmt.Sprintf("an input of %s changed from %s to %s", kernel.Name, describe(before[i]), describe(t))
		}
	}
	for i, t := range kernel.Outputs[:min(len(kernel.Outputs), len(known.Outputs))] {
		if !t.Equal(known.Outputs[i]) {
			return fmt.Sprintf("the result of %s changed from %s to %s", kernel.Name, describe(known.Outputs[i]), describe(t))
		}
	}
	return kernel.Name + " has another value for an argument that is part of the program"
}

func operandsOf(k *kernel.Kernel) (types []hlo.Type) {
	for i, role := range k.Roles {
		if role == kernel.Operand {
			types = append(types, k.Params[i])
		}
	}
	return types
}

// describe writes a type as f32[2, 3].
func describe(t hlo.Type) string {
	return t.DType.String() + strings.ReplaceAll(fmt.Sprint(t.Dims), " ", ", ")
}

// listed names the first few distinct ops.
func listed(kernels []*kernel.Kernel) string {
	const most = 4
	var names []string
	for _, kernel := range kernels {
		if slices.Contains(names, kernel.Name) {
			continue
		}
		if len(names) == most {
			return strings.Join(names, ", ") + " and more"
		}
		names = append(names, kernel.Name)
	}
	return strings.Join(names, ", ")
}
