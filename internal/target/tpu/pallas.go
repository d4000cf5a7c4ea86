package tpu

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/target"
)

// pallasKernel is a row of the table of JAX's kernels for a TPU.
type pallasKernel struct {
	// function names one in _torchtpu_jax/kernels.py.
	function string
	// call returns the function's arguments and options, or no arguments to decline. Any padding in the operands holds zeros.
	call func(in hlo.Instr, operands []hlo.Value) (arguments []hlo.Value, options map[string]any)
	// lacks counts the composite's last results that the function does not give. The body computes those, if they are used.
	lacks int
}

var pallasKernels = map[string]pallasKernel{
	hlo.AttentionName:         {function: "splash_forward", call: splashCall, lacks: 1},
	hlo.AttentionBackwardName: {function: "splash_backward", call: splashCall},
	hlo.GroupedMatMulName:     {function: "megablox_matmul", call: megabloxCall},
	hlo.GroupedSumsName:       {function: "megablox_sums", call: megabloxCall},
}

// WithPallas returns a target that prefers JAX's kernels. export is given a request while a program is lowered. Any
// backend can run the result, since JAX interprets a kernel for a platform that is no TPU.
func WithPallas(t target.Target, export func(jax.Request) (module string, err error)) target.Target {
	t.JAXKernels = target.Kernels{}
	for name, k := range pallasKernels {
		t.JAXKernels[name] = func(in hlo.Instr, operands []hlo.Value) []hlo.Value {
			arguments, options := k.call(in, in.ZeroPadded(operands))
			if arguments == nil {
				return nil
			}
			module, err := export(jax.Request{Function: k.function, Platform: t.JAXPlatform, Arguments: jax.ArraysOf(arguments), Options: options})
			if err != nil {
				panic(fault.New(fault.Runtime, "%v: unset TORCH_TPU_KERNELS to use our own kernels", err))
			}
			given := len(in.Results()) - k.lacks
			results := operands[0].Builder().Imported(module, in.Results()[:given], arguments...)
			if k.lacks > 0 {
				results = append(results, in.Body(operands, nil)[given:]...)
			}
			return results
		}
	}
	return t
}

// Both kernels work on blocks of this many rows.
const pallasBlock = 128

// inBlocks reports whether the kernels take an array whose rows lie along a dimension.
func inBlocks(x hlo.Value, dim int) bool {
	return (x.DType() == hlo.Float32 || x.DType() == hlo.BFloat16) && !x.IsEmpty() && x.Dim(dim)%pallasBlock == 0
}

func splashCall(in hlo.Instr, operands []hlo.Value) ([]hlo.Value, map[string]any) {
	const heads, length = 1, 2
	attributes, query, key, value := in.Attributes(), operands[0], operands[1], operands[2]
	if slices.ContainsFunc([]string{"has_bias", "has_dropout", "has_bounds", "has_log_sums_gradient"}, attributes.Bool) ||
		!inBlocks(query, length) || !inBlocks(key, length) || query.DType() != key.DType() || !key.Type().Equal(value.Type()) || query.Dim(0) != key.Dim(0) {
		return nil, nil
	}
	// Padding among the heads would pair the queries with other keys.
	if in.TrueSize(operands, 0, heads).Exists() || in.TrueSize(operands, 1, heads).Exists() {
		return nil, nil
	}
	arguments := slices.Clone(operands[:4])
	if in.Name() == hlo.AttentionBackwardName {
		arguments = slices.Insert(arguments, 0, operands[4].Convert(query.DType()))
	}
	if keys := in.TrueSize(operands, 1, length); keys.Exists() {
		arguments = append(arguments, key.Builder().Iota(hlo.Int32, []int{key.Dim(length)}, 0).Ge(keys).Convert(hlo.Int32))
	}
	return arguments, map[string]any{"is_causal": attributes.Bool("is_causal")}
}

func megabloxCall(in hlo.Instr, operands []hlo.Value) (arguments []hlo.Value, options map[string]any) {
	// Zeros after the last offset would be groups of a negative size.
	if !inBlocks(operands[0], 0) || in.TrueSize(operands, 2, 0).Exists() {
		return nil, nil
	}
	if in.Name() == hlo.GroupedMatMulName {
		options = map[string]any{"is_transposed": in.Attributes().Int("summed") == 2}
	}
	return []hlo.Value{operands[0], operands[1], hlo.GroupSizes(operands[2])}, options
}
