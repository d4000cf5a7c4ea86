package tpus

// Wiring says how libtpu wants the devices of one kind of host described. The figures are those of Google's own
// PyTorch backend, in its csrc/common/tpu_hardware.cc. Those of v4 are v5p's.
type Wiring struct {
	// Devices is the number of devices in a chip. If it is over one, bounds have it as a fourth axis.
	Devices int
	// shapes holds the usual arrangements of some or all of a host's chips.
	shapes [][]int
}

var (
	inPairs = [][]int{{1, 1, 1}, {1, 2, 1}, {2, 2, 1}}
	inRows  = [][]int{{1, 1, 1}, {2, 2, 1}, {2, 4, 1}}

	wirings = map[string]Wiring{
		"0x005e": {1, inPairs}, "0x0062": {1, inPairs}, "0x0063": {1, inRows}, "0x006f": {1, inRows}, "0x0076": {2, inPairs},
		// These are TPU 8t and 8i.
		"0x007c": {1, inPairs}, "0x0083": {2, [][]int{{1, 1, 1}, {2, 1, 1}, {4, 1, 1}}},
	}
)

// WiringOf takes a PCI id. A chip that is not known is taken for one device.
func WiringOf(pciID string) Wiring {
	if w, known := wirings[pciID]; known {
		return w
	}
	return Wiring{1, [][]int{{1, 1, 1}}}
}

// ShapesInHost returns the usual arrangements of chips within one host.
func (w Wiring) ShapesInHost() [][]int { return w.shapes }

// Bounds returns libtpu's bounds for chips in some shape, if those have the given number of devices.
func (w Wiring) Bounds(shape []int, devices int) (bounds []int, fits bool) {
	bounds = []int{1, 1, 1}
	copy(bounds, shape)
	if w.Devices > 1 {
		bounds = append(bounds, w.Devices)
	}
	return bounds, len(shape) > 0 && product(bounds) == devices
}
