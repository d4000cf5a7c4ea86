package tpus

import "slices"

// Speeds are the nominal figures of one device, which is half of a tpu7x chip. They are from JAX's
// jax/_src/tpu_info.py, and those of the links from Google's "How to Scale Your Model" and Cloud TPU's pages.
type Speeds struct {
	// Hertz is the clock, by which the compiler's cycles become a time.
	Hertz float64
	// FLOPs is the operations a second of a bfloat16 matmul, and Int8FLOPs and Float8FLOPs those of narrower ones.
	FLOPs, Int8FLOPs, Float8FLOPs float64
	// MatrixUnit is the side of the square that a matmul is cut into.
	MatrixUnit int
	// VectorLanes is the number of elementwise operations in one cycle.
	VectorLanes int
	// Bandwidth is the bytes a second of HBM, and LinkBandwidth those of one link in one direction.
	Bandwidth, LinkBandwidth float64
	// OnChip is the bytes of fast memory in which the compiler may keep temporaries.
	OnChip int
	// KernelMemory is what a Pallas kernel may take of that, unless a flag of libtpu's raises it.
	KernelMemory int
	// Rows16 is the rows in a tile of 16-bit elements.
	Rows16 int
}

var (
	v4Speeds    = Speeds{1.05e9, 275e12, 275e12, 275e12, 128, 4096, 1.23e12, 45e9, 128 * mebibyte, 16 * mebibyte, 8}
	v5eSpeeds   = Speeds{1.5e9, 197e12, 394e12, 197e12, 128, 4096, 0.82e12, 50e9, 128 * mebibyte, 16 * mebibyte, 8}
	v5pSpeeds   = Speeds{1.75e9, 459e12, 918e12, 459e12, 128, 8192, 2.46e12, 100e9, 128 * mebibyte, 16 * mebibyte, 8}
	v6eSpeeds   = Speeds{1.75e9, 918e12, 1840e12, 918e12, 256, 4096, 1.64e12, 100e9, 128 * mebibyte, 32 * mebibyte, 8}
	tpu7xSpeeds = Speeds{2.2e9, 1154e12, 1154e12, 2308e12, 256, 4096, 3.7e12, 50e9, 64 * mebibyte, 32 * mebibyte, 16}
	// No clock, vector unit or link of TPU 8 is published, so those are tpu7x's.
	tpu8iSpeeds = Speeds{2.2e9, 550e12, 550e12, 4404e12, 256, 4096, 4.3e12, 50e9, 192 * mebibyte, 32 * mebibyte, 16}
	tpu8tSpeeds = Speeds{2.2e9, 996e12, 996e12, 5977e12, 256, 4096, 6.4e12, 50e9, 128 * mebibyte, 32 * mebibyte, 16}
)

// IsRing reports whether the two ends of one of the slice's axes are linked. A flat slice has such links along
// a whole pod's side, and any other only if it is made of whole cubes of 64 chips.
func (s Slice) IsRing(side int) bool {
	if len(s.Shape) == 2 {
		return side == 16
	}
	return !slices.ContainsFunc(s.Shape, func(each int) bool { return each%4 != 0 })
}
