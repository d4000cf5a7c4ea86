package target

import "torchtpu-go/internal/hlo"

// XLA fuses a sum of up to this many terms with its neighbours. It turns a longer one into several
// kernels of scalar code, which are slow both to compile and to run.
const MaxFusedTerms = 32

// Combinations holds the operations that hlo.Instr.Combination may name.
var Combinations = map[string]func(hlo.Value, hlo.Operand) hlo.Value{
	"stablehlo.add": hlo.Value.Add, "stablehlo.multiply": hlo.Value.Mul, "stablehlo.maximum": hlo.Value.Max, "stablehlo.minimum": hlo.Value.Min,
	"stablehlo.or": hlo.Value.Or, "stablehlo.and": hlo.Value.And,
}

// Reduced reduces one array along dims.
func Reduced(x, identity hlo.Value, dims []int, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	return hlo.Reduce([]hlo.Value{x}, []hlo.Value{identity}, dims, hlo.Binary(combine))[0]
}
