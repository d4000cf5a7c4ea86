package kernel

// Collective is the part of a kernel that other ranks take part in. A program's collectives all belong
// to one group. It is never padded, since every rank must launch the same one.
type Collective interface {
	// Devices returns the plugin's id for the device of each replica, in rising order.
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
