package schedule

import (
	"torchtpu-go/internal/program"
)

// With two ranks of the GPT benchmark, a smaller exchange on the host is as quick with a copy as in place.
const minInPlaceBytes = 1 << 20

// donate lets each output take the memory of the input that it replaces, if nothing else needs that.
func (p *planner) donate() {
	first := 0
	if p.IsOneCall {
		// Whether the other ranks come cannot be known in advance, so nothing before a collective may be for good.
		for number, l := range p.Launches {
			if l.Exact.Devices() != nil {
				first = number
			}
		}
	}
	// places holds each input's place in the present launch, plus one, until it is donated.
	places, isStored := zeroed(&p.history.tables.places, len(p.Facts)), zeroed(&p.history.tables.isStored, len(p.Facts))
	for number := range p.Launches {
		l := &p.Launches[number]
		for i, id := range l.Inputs {
			places[id] = int32(i + 1)
		}
		for output, id := range l.Outputs {
			old := p.Facts[id].Replaces
			for old >= 0 && p.Facts[old].Stored == nil && !isStored[old] {
				old = p.Facts[old].Replaces
			}
			if number < first || old < 0 || places[old] == 0 || p.lastUse[old] > int32(number) {
				continue
			}
			if input := int(places[old] - 1); l.Program.Inputs[input].Equal(l.Program.Results[output]) && p.mayDonate(l, old) {
				l.Program.Donations, places[old] = append(l.Program.Donations, program.Donation{Input: input, Output: output}), 0
			}
		}
		for _, id := range l.Inputs {
			places[id] = 0
		}
		for _, id := range l.Outputs {
			isStored[id] = true
		}
	}
}

// mayDonate is false for a lone collective on devices that the ranks do not compare whole. One rank may still hold the input
// that another has dropped, and their executables would then differ. An exchange that fails leaves its memory half
// written, so that is never a parameter's, nor anything that is quick to copy.
func (p *planner) mayDonate(l *Launch, donor program.ID) bool {
	collective := l.Exact.Kernels[0].Collective
	if collective == nil || len(l.Nodes) > 1 {
		return true
	}
	isCompared := p.Nodes[l.Nodes[0]].Group != 0 && p.Nodes[l.Nodes[0]].IsApart
	return (collective.RunsOnHost() || isCompared) && !p.Facts[donor].IsParameter && p.Types[donor].Bytes() >= minInPlaceBytes
}
