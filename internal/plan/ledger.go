package plan

import (
	"math"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/tape"
)

// role says what a tensor is to the script.
type role uint8

const (
	noRole role = iota
	parameter
	gradient
	optimizerState
)

// block is the memory of one tensor, through all the updates that are made in place.
type block struct {
	hlo.Type
	// It is held on a device from the launch born up to the launch died, and is first read by firstUse.
	device, born, died, firstUse int
	role                         role
	// isExchanged marks the operand or the result of a collective.
	isExchanged bool
	// site and op say what made it.
	site int32
	op   string
}

const (
	never    = math.MaxInt
	fromHost = "copies from the host"
)

// ledger follows the life of every tensor of a run. Its clock is the number of launches so far.
type ledger struct {
	blocks  []*block
	holding map[*tape.Cell]*block
	// leaving holds the cells that were given up since the last launch. The next may still have them as inputs.
	leaving []*tape.Cell
	devices int
	clock   int
}

// Watch follows the memory of one device from now on.
func (l *ledger) Watch(r *tape.Tape) {
	device := l.devices
	l.devices++
	r.Memory.Watch = func(c *tape.Cell, isHeld bool) {
		if isHeld {
			l.holding[c] = &block{Type: c.Type, device: device, born: l.clock, died: never, firstUse: never, site: int32(r.Caller.Site), op: fromHost}
			l.blocks = append(l.blocks, l.holding[c])
		} else if b := l.holding[c]; b != nil {
			b.died, l.leaving = l.clock, append(l.leaving, c)
		}
	}
}

// note takes a launch into account, and returns its device.
func (l *ledger) note(launch *outcome.Launch) (device int) {
	for _, c := range launch.Inputs {
		if b := l.holding[c]; b != nil {
			device, b.died, b.firstUse = b.device, max(b.died, l.clock+1), min(b.firstUse, l.clock)
			b.isExchanged = b.isExchanged || launch.Collective != nil
		}
	}
	for i, position := range launch.Program.Producers() {
		if b := l.holding[launch.Outputs[i]]; b != nil {
			device, b.site, b.op = b.device, launch.Sites[position], launch.Program.Kernels[position].Name
			b.isExchanged = launch.Collective != nil
		}
	}
	for input, output := range launch.Program.Donated() {
		if b, cell := l.holding[launch.Inputs[input]], launch.Outputs[output]; b != nil {
			// The output's own block is never held.
			l.holding[cell].died = l.clock
			l.holding[cell], b.died = b, never
		}
	}
	for _, c := range l.leaving {
		delete(l.holding, c)
	}
	l.leaving, l.clock = l.leaving[:0], l.clock+1
	return device
}

// assign gives a role to the cells that have none. It holds for the whole life of their memory.
func (l *ledger) assign(cells []*tape.Cell, r role) {
	for _, c := range cells {
		if b := l.holding[c]; b != nil && b.role == noRole {
			b.role = r
		}
	}
}

// span returns the launches that a block is held for. What the script keeps on the device after the last launch counts
// at one more moment, and so does a model that was dropped before any launch used it.
func (l *ledger) span(b *block) (begin, end int) {
	if b.role != noRole {
		return b.born, min(max(b.died, b.born+1), l.clock+1)
	}
	return b.born, min(b.died, l.clock+1)
}
