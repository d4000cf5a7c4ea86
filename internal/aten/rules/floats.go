package rules

import (
	"math"

	"torchtpu-go/internal/hlo"
)

// roundoff is the largest relative error of rounding to a float dtype.
func roundoff(dtype hlo.DType) float64 { return math.Ldexp(1, -dtype.SignificandBits()) }

// machineEpsilon is the spacing above one of a float or complex dtype, and zero for an integer one.
func machineEpsilon(dtype hlo.DType) float64 {
	if !dtype.IsInexact() {
		return 0
	}
	return 2 * roundoff(dtype.Real())
}

// exponentField returns where a float's exponent starts, and its bias.
func exponentField(dtype hlo.DType) (shift, bias int) {
	shift = dtype.SignificandBits() - 1
	return shift, 1<<(8*dtype.Size()-shift-2) - 1
}

func smallestNormal(dtype hlo.DType) float64 {
	_, bias := exponentField(dtype)
	return math.Ldexp(1, 1-bias)
}
