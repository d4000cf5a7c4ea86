package padding

import (
	"errors"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/program"
)

// verify pads an instance as the variant that was chosen for it is padded, and compares the two texts.
func (f *family) verify(in *instance, chosen *program.Program, poison bool) {
	known := f.variants[slices.IndexFunc(f.variants, func(v *variant) bool { return v.padded == chosen })]
	fresh := *known
	fresh.instance = in
	matches := known.computes(in) && fresh.build(poison) == nil
	if matches {
		kernels := slices.Clone(fresh.padded.Kernels)
		for position, padded := range known.paddings {
			if padded != nil && !padded.AssumesSame(fresh.paddings[position]) {
				kernels[position] = chosen.Kernels[position]
			}
		}
		want, wantErr := in.program.WithKernels(kernels, len(known.limits)).Func().Module(nil)
		have, haveErr := chosen.Func().Module(nil)
		if err := errors.Join(wantErr, haveErr); err != nil {
			panic(err)
		}
		matches = have == want
	}
	if !matches {
		panic(fault.Stale("padded program for %v", in.program.Ops()))
	}
}
