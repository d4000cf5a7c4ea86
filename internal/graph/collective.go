package graph

import "slices"

// Collective is the part of a kernel that other ranks take part in. A program's collectives all belong
// to one group. It is never padded, since every rank must launch the same one.
type Collective interface {
	// Devices returns the plugin's id for the device of each replica.
	Devices() []int
	// Meet comes before each launch. It fails if it finds that the ranks do not bring the same key.
	Meet(offer Offer) (Meeting, error)
	// RunsOnHost says that Run takes the place of the program, which then has this kernel alone.
	RunsOnHost() bool
	Run(input, output []byte) error
}

// Offer is what a rank is about to launch.
type Offer struct {
	// Key is what the ranks must agree on. It is nil if this one cannot launch, which spares the others their timeout.
	Key []byte
	// Joined is set for a tentative launch. It is the key of the whole program, and Key that of its first collective.
	Joined []byte
}

// Meeting is the outcome of an Offer.
type Meeting struct {
	// Joins says that every rank has offered the same joined program.
	Joins bool
	// Await calls wait, which is to see the launch to its end. It gives up if the other ranks turn out not to have
	// come. The launch is then still under way, and its memory must never be freed.
	Await func(wait func() error) (isAbandoned bool, err error)
}

// Offer returns that of a launch with collectives.
func (l *Launch) Offer() Offer {
	p := l.Program
	first := p.Kernels[slices.IndexFunc(p.Kernels, func(k *Kernel) bool { return k.Collective != nil })]
	switch {
	case len(p.Kernels) == 1:
		return Offer{Key: first.id[:]}
	case l.IsTentative:
		return Offer{first.id[:], p.Key()}
	}
	return Offer{Key: p.Key()}
}

// FirstCollective returns the call of a launch's first collective.
func (l *Launch) FirstCollective() Position {
	return l.Calls[slices.IndexFunc(l.Program.Kernels, func(k *Kernel) bool { return k.Collective != nil })]
}

// An exchange on the host works in place from this size on.
const minInPlaceBytes = 1 << 20

// mayDonate is false for a collective alone on its devices. One rank may still hold the input that another has
// dropped, and their executables would then differ. An exchange that fails on the host leaves its memory half
// written, so that is never a weight's, nor anything that is quick to copy.
func (l *Launch) mayDonate(donor *Value) bool {
	if l.RunsOnHost() {
		return !donor.IsWeight && donor.Type.Bytes() >= minInPlaceBytes
	}
	return l.Collective == nil || len(l.Program.Kernels) > 1
}

// Devices returns the devices that the program runs on together, or nil if any one can run it.
func (p *Program) Devices() []int { return p.devices }

func collectiveOf(kernels []*Kernel) Collective {
	for _, kernel := range kernels {
		if kernel.Collective != nil {
			return kernel.Collective
		}
	}
	return nil
}

// apart divides a list so that each item with a collective is a part of its own.
func apart[T any](items []T, kernelOf func(T) *Kernel) (parts [][]T) {
	begin := 0
	for i, item := range items {
		if kernelOf(item).Collective != nil {
			parts, begin = append(parts, items[begin:i], items[i:i+1]), i+1
		}
	}
	return slices.DeleteFunc(append(parts, items[begin:]), func(part []T) bool { return len(part) == 0 })
}
