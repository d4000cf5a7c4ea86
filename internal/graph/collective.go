package graph

import "time"

// Collective is the part of a kernel that other ranks take part in. A program's collectives all belong
// to one group. It is never padded, since every rank must launch the same one.
type Collective interface {
	// Devices returns the plugin's id for the device of each replica.
	Devices() []int
	// Meet waits for the other ranks, and fails unless all bring the same key. A rank that cannot
	// launch brings nil, to spare the others their timeout.
	Meet(key []byte) error
	// RunsOnHost says that Run takes the place of the program, which then has this kernel alone.
	RunsOnHost() bool
	Run(input, output []byte) error
	Timeout() time.Duration
	// Failed names the collective in an error, and keeps its group from further use.
	Failed(err error) error
}

// mayDonate is false for a collective alone on its devices. One rank may still hold the input that
// another has dropped, and their executables would then differ.
func (l *Launch) mayDonate() bool {
	return l.Collective == nil || l.Collective.RunsOnHost() || len(l.Program.Kernels) > 1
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
