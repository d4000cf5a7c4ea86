package hlo

var barrierOp = &primitive{name: "stablehlo.optimization_barrier", pad: padAlike}

// Barrier returns its operands, and keeps XLA from moving or fusing work across them.
func Barrier(values ...Value) []Value {
	return values[0].b.emitMany(instr{prim: barrierOp}, TypesOf(values), values...)
}
