package tpus

import "slices"

// These flags of libtpu's are those of MaxText's benchmarks/xla_flags_library.py, and of the recipes in AI-Hypercomputer/tpu-recipes.
var (
	// These let a gather run beside a matmul. tpu7x gives collectives to its SparseCores by default instead.
	overlapFlags = []string{
		"--xla_tpu_enable_async_collective_fusion=true", "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
		"--xla_tpu_enable_async_collective_fusion_multiple_steps=true", "--xla_tpu_overlap_compute_collective_tc=true",
		"--xla_enable_async_all_gather=true",
	}
	// These give a fusion or a kernel more of the chip's fast memory, in a dense model and in one with experts.
	memoryFlags = map[string][2]string{
		"v6e":   {"--xla_tpu_scoped_vmem_limit_kib=98304", "--xla_tpu_scoped_vmem_limit_kib=81920"},
		"tpu7x": {"--xla_tpu_scoped_vmem_limit_kib=65536", "--xla_tpu_scoped_vmem_limit_kib=65536"},
	}
)

// RecipeFlags returns what published recipes put in LIBTPU_INIT_ARGS for a model on this generation.
func (g *Generation) RecipeFlags(hasCollectives, hasExperts bool) (flags []string) {
	if both, isKnown := memoryFlags[g.Name]; isKnown && hasExperts {
		flags = append(flags, both[1])
	} else if isKnown {
		flags = append(flags, both[0])
	}
	if hasCollectives && slices.Contains([]string{"v5e", "v5p", "v6e"}, g.Name) {
		flags = append(flags, overlapFlags...)
	}
	return flags
}
