package schedule

import (
	"cmp"
	"slices"
	"sort"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule/padding"
)

// pad chooses the sizes at which each program runs. A program may have to be divided for that, and its parts are then padded in turn.
func (p *planner) pad() {
	if p.Padding == padding.Off {
		return
	}
	// stored follows the type in which each value will lie on the device.
	stored := zeroed(&p.history.tables.stored, len(p.Facts))
	for id := range p.Facts {
		stored[id] = p.Facts[id].Stored
	}
	request := &p.history.tables.request
	request.Mode, request.IsDeterministic = p.Padding, p.IsDeterministic
	var undivided *program.Part
	for number, singlesEnd := 0, 0; number < len(p.Launches); number++ {
		l := &p.Launches[number]
		if l.IsIdle() {
			continue
		}
		isFixed := l.Exact.Devices() != nil
		request.Program, request.Inputs, request.Step, request.IsSingleOp = l.Exact, request.Inputs[:0], p.stepOf(l), number < singlesEnd
		for _, id := range l.Inputs {
			request.Inputs = append(request.Inputs, padding.Input{Stored: stored[id], IsParameter: p.Facts[id].IsParameter})
			isFixed = isFixed || p.Facts[id].IsShared
		}
		var choice padding.Choice
		if !isFixed {
			// The exact program is always right, so a panic need not end the cut.
			p.Err = cmp.Or(p.Err, fault.Catch(func() { choice = p.history.Padding.Choose(request) }))
		}
		if choice.Splits != nil {
			if choice.IsOpByOp {
				singlesEnd, undivided = number+len(l.Nodes), &l.Part
			}
			p.divide(number, choice.Splits)
			number--
			continue
		}
		if request.IsSingleOp {
			l.Undivided = undivided
		}
		if l.Note, l.sizes = choice.Note, choice.Sizes; choice.Padded != nil {
			l.Program = l.Exact.PaddedAs(choice.Padded)
		}
		for i, id := range l.Inputs {
			stored[id] = &l.Program.Inputs[i]
		}
		for i, id := range l.Outputs {
			stored[id] = &l.Program.Results[i]
		}
	}
}

// divide cuts the program of one launch before some of its kernels. The launches before it stay as they are.
func (p *planner) divide(number int, splits []int) {
	var parts [][]int
	begin, earlier := 0, p.Launches[:number]
	for _, end := range append(splits, len(p.parts[number])) {
		parts, begin = append(parts, p.parts[number][begin:end]), end
	}
	p.parts = slices.Replace(p.parts, number, number+1, parts...)
	p.makePrograms()
	copy(p.Launches, earlier)
}

// stepOf returns the step of a launch's last op.
func (p *planner) stepOf(l *Launch) int {
	i := sort.Search(len(p.Ops), func(i int) bool { return p.Ops[i].End > l.Nodes[len(l.Nodes)-1] })
	return p.Ops[i].Step
}
