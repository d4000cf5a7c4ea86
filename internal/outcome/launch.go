// Package outcome owns the rule for failure: after one, tensors are as the CPU would have left them had that call raised.
//
// It follows each launch from its cut until its calls are known to stand, and undoes the writes of those that do not.
// Launches and batches cross to the device's goroutines. The rest needs the recording lock.
package outcome

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// Launch is one run of a program on cells. Whoever issues it must release its inputs and outputs.
type Launch struct {
	// Program is nil for a Download, and for a launch that copies its one input to a cell with other padding, by way of
	// the host. Uploaded then holds its bytes, if the host has kept them.
	Program  *program.Program
	Uploaded []byte
	Download *Download
	// Recomputes marks a launch that fills the cells of dropped values again. Its Calls are those that first made them.
	// NeededBy is the first call that waits for it, or zero for a read.
	Recomputes bool
	NeededBy   tape.Position
	// IsTight says that memory may not suffice for it and the launch before it together.
	IsTight bool
	// Exact is the program before any padding, and Sites holds the site of each of its kernels.
	Exact           *program.Program
	Sites           []int32
	Note            string
	Inputs, Outputs []*tape.Cell
	// Undivided is set for an op of irregular work. It has the programs and the sites of all the ops that were cut with it.
	Undivided *Launch
	// Numbers is the argument that follows the inputs. The last argument of all is a Float32 NaN, for the program's fences.
	Numbers []byte
	// Batch is that of the launch, and Calls holds the call behind each of its kernels.
	Batch *Batch
	Calls []tape.Position
	// MayFail says of each check of the kernels whether the bounds of its operands leave room for a failure.
	MayFail []bool
	// Overwritten holds the values within the program that their storages get back if a later call fails.
	Overwritten []Overwritten
	// OtherBytes is the device memory that is held meanwhile by values other than the inputs. Bytes is all that is held
	// while the launch runs, other than its temporaries. Allocated is the device's Memory.Allocated at its cut.
	OtherBytes, Bytes, Allocated int
	// Collective is set if other ranks launch the program too.
	Collective kernel.Collective
	// Group is not zero if that is all that the launch does, and it may be merged with others.
	Group int32
	// Parts lists the launches that a merged one stands for. They keep their holds, calls and flags.
	Parts []*Launch
	// IsTentative says that the other ranks may have other work around the same collectives.
	IsTentative bool
	// Failure is an error of ours that came up during the cut. The launch runs, and the next read raises it.
	Failure error
}

// Merge returns the launch of a merged program. Its batch only sums up those of its parts.
func Merge(parts []*Launch, p *program.Program, inputs, outputs []*tape.Cell) *Launch {
	last := parts[len(parts)-1]
	l := &Launch{
		Program: p, Exact: p, Parts: parts, Inputs: inputs, Outputs: outputs, Bytes: last.Bytes, Allocated: last.Allocated,
		Batch: &Batch{Span: last.Batch.Span, IsOneCall: last.Batch.IsOneCall},
	}
	for _, part := range parts {
		l.Numbers, l.Collective = append(l.Numbers, part.Numbers...), cmp.Or(l.Collective, part.Collective)
		l.Batch.IsDoubtful = l.Batch.IsDoubtful || part.Batch.IsDoubtful
	}
	// The inputs of the earlier parts are now freed only at its end.
	for _, input := range inputs {
		if input.IsVacated && !input.Mark.IsDonated {
			l.Bytes += input.Type.Bytes()
		}
	}
	in, out, donated := p.Bytes()
	l.OtherBytes = max(l.Bytes-in-out+donated, 0)
	return l
}

// Overwritten is such a value, with its ID in the program's graph.
type Overwritten struct {
	ID    program.ID
	Value *tape.Value
}

// Download is a copy to the host that Python does not wait for.
type Download struct {
	Type hlo.Type
	// Data is the host's memory, which must last until Done is closed.
	Data []byte
	At   tape.Position
	Done chan struct{}
}

// IsUpkeep reports whether the launch only moves a value, or computes it again. That is no call's work, so no failure makes it void.
func (l *Launch) IsUpkeep() bool { return l.Calls == nil && l.Parts == nil || l.Recomputes }

// RunsOnHost reports whether the launch is a download, or a collective that needs no program. Later launches may overtake it.
func (l *Launch) RunsOnHost() bool {
	return l.Download != nil || l.Collective != nil && l.Collective.RunsOnHost()
}

// MarkTaken notes that the launch has been given the buffers that it was to be donated.
func (l *Launch) MarkTaken() {
	for _, d := range l.Program.Donations {
		l.Inputs[d.Input].IsTaken.Store(true)
	}
}

// Offer returns that of a launch with collectives.
func (l *Launch) Offer() kernel.Offer {
	p := l.Program
	switch first := p.Kernels[p.FirstCollective()]; {
	case l.Group != 0:
		// The ranks go on comparing it, or they would not learn that all of them have merged it.
		return kernel.Offer{Key: first.Key(), Joined: p.Key()}
	case len(p.Kernels) == 1:
		return kernel.Offer{Key: first.Key()}
	case l.IsTentative:
		return kernel.Offer{Key: first.Key(), Joined: p.Key()}
	}
	return kernel.Offer{Key: p.Key()}
}

// MayRunApart reports whether a launch has other work around its collectives, or a donation, which the other ranks need not have.
func (l *Launch) MayRunApart() bool {
	return l.IsTentative && len(l.Program.Kernels) > 1 || l.Group != 0 && len(l.Program.Donations) > 0
}

// FirstCollective returns the call of a launch's first collective.
func (l *Launch) FirstCollective() tape.Position { return l.Calls[l.Program.FirstCollective()] }

// CheckInputs fails the first call of the launch that uses a value which is known to be void, or has no buffer. The
// launches that fill its inputs must have been issued, or not yet begun.
func (l *Launch) CheckInputs() {
	for i, cell := range l.Inputs {
		if cell.Err == nil && !cell.IsVoid() {
			continue
		}
		f := tape.Failure{At: tape.Never, Err: cell.Err}
		if cell.IsVoid() {
			f.Err, f.Cause = cell.Made.Span.Failure().Err, cell.Made.Span
		}
		l.Exact.EachInputUse(func(input, position, _ int) {
			if input == i {
				f.At = min(f.At, l.Calls[position])
			}
		})
		l.Batch.Span.Note(f)
	}
}

// ApplyFlags fails the first call of a launch that has ended, if its flags show a failed check or its inputs have turned out
// to be void. Earlier launches must have had their turn. If the flags could not be read, each check in doubt fails with err.
func (l *Launch) ApplyFlags(flags []byte, err error) {
	if l.IsUpkeep() {
		return
	}
	// A check on a void operand has seen made-up values, so the operand's own error comes first.
	l.CheckInputs()
	check := 0
	for position, k := range l.Exact.Kernels {
		for i := range k.Checks {
			if err != nil && l.MayFail[check] {
				l.Batch.Span.Fail(l.Calls[position], err)
			} else if flags != nil && flags[check] != 0 {
				l.Batch.Span.Fail(l.Calls[position], &k.Checks[i])
			}
			check++
		}
	}
}

// withhold takes back the donations of some cells, and returns their size.
func (l *Launch) withhold(cells map[*tape.Cell]bool) (bytes int) {
	if l.Program == nil {
		return 0
	}
	p := *l.Program
	p.Donations = slices.DeleteFunc(slices.Clone(p.Donations), func(d program.Donation) bool {
		if cells[l.Inputs[d.Input]] {
			bytes += p.Inputs[d.Input].Bytes()
		}
		return cells[l.Inputs[d.Input]]
	})
	if len(p.Donations) < len(l.Program.Donations) {
		l.Program = &p
	}
	return bytes
}
