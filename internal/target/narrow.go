package target

import "torchtpu-go/internal/hlo"

// A quantised matmul reaches a target as a plain one whose operands have been widened, whether a rule has built it or
// a library such as torchao. Each target looks through that widening, so the wide arrays are never made.

// BeforeWidening returns x as it was before it was converted from a type of one byte, or else the zero Value.
func BeforeWidening(x hlo.Value) hlo.Value {
	producer, sources := x.Producer()
	switch producer.Name() {
	case "stablehlo.convert":
		from := sources[0].DType()
		// Each of these conversions is exact.
		if from == hlo.Int8 && (x.DType() == hlo.Int32 || x.DType().IsFloat() && !x.DType().IsFloat8()) ||
			from.IsFloat8() && (x.DType() == hlo.Float32 || x.DType() == hlo.BFloat16) {
			return sources[0]
		}
	case "stablehlo.transpose":
		if narrow := BeforeWidening(sources[0]); narrow.Exists() {
			return narrow.Transpose(producer.Dimensions()...)
		}
	case "stablehlo.reshape":
		if narrow := BeforeWidening(sources[0]); narrow.Exists() {
			return narrow.Reshape(x.Dims()...)
		}
	}
	return hlo.Value{}
}
