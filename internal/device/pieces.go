package device

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/tape"
)

// A launch may be unable to run as a whole: its program does not compile or fit, or some of its calls are void.
// Nothing has been donated by then. So it is planned again, in pieces, and a piece that fails is halved until one
// kernel is to blame.

// runner runs a piece to its end, gives its outputs their buffers, and fills its flags.
type runner func(piece *outcome.Launch, flags []byte) error

// rehearse finds pieces in which a launch's calls can run, and returns the position after each. admit says whether a piece
// compiles and fits, and wholeErr, if set, is why the whole does not. A call that fits in no piece is failed.
func rehearse(l *outcome.Launch, admit runner, wholeErr error) (ends []int) {
	p := newPieces(l, l.Batch.Span, admit)
	p.run(len(p.Nodes), wholeErr)
	return p.ends
}

// runInPieces runs the calls that are not void, at first in the given pieces, and returns the launch's flags.
func runInPieces(l *outcome.Launch, run runner, ends []int) (flags []byte) {
	p := newPieces(l, l.Batch.Span, run)
	p.runBy(ends)
	return p.finish()
}

// runAllInPieces is runInPieces for a launch that is never void. If it fails, the launch is as it was, and may be tried again.
func runAllInPieces(l *outcome.Launch, run runner, ends []int) (flags []byte, err error) {
	p := newPieces(l, &tape.Span{}, run)
	if p.runBy(ends); p.span.Failure() == nil {
		return p.finish(), nil
	}
	p.free(func(program.ID) bool { return true })
	return nil, p.span.Failure().Err
}

// runApart runs a tentative launch whose ranks differ. Each collective is a piece of its own, as it is in eager code.
func runApart(l *outcome.Launch, run runner) (flags []byte) {
	var ends []int
	for position, k := range l.Program.Kernels {
		if k.Collective != nil {
			ends = append(ends, position, position+1)
		}
	}
	return runInPieces(l, run, ends)
}

// pieces is a launch as work that is being planned again. A node is dropped once it has run, or is known to be void.
type pieces struct {
	tape.Work
	launch  *outcome.Launch
	outputs []program.ID
	// span says which calls are void, and is told of each that fails.
	span   *tape.Span
	runner runner
	// made holds the cells that the pieces have filled so far, and held is their memory.
	made map[program.ID]*tape.Cell
	held int
	// flags is the launch's, and firstChecks holds the place in it of each node's.
	flags       []byte
	firstChecks []int
	// ends holds the position after each piece that has been dealt with.
	ends []int
}

func newPieces(l *outcome.Launch, span *tape.Span, run runner) *pieces {
	p := &pieces{launch: l, span: span, runner: run, made: map[program.ID]*tape.Cell{}, flags: make([]byte, len(l.MayFail)), firstChecks: []int{0}}
	p.Graph, p.outputs = l.Program.Graph(l.Numbers)
	p.Facts = make([]tape.Fact, len(p.Types))
	for _, id := range p.outputs {
		p.Facts[id].Holders++
	}
	for _, o := range l.Overwritten {
		p.Facts[o.ID].Holders++
	}
	for i, k := range l.Program.Kernels {
		p.firstChecks = append(p.firstChecks, p.firstChecks[i]+len(k.Checks))
	}
	return p
}

func (p *pieces) runBy(ends []int) {
	for _, end := range append(slices.Clip(ends), len(p.Nodes)) {
		p.run(end, nil)
	}
}

// run tries the nodes that are left before end as one piece, unless that is already known to fail with err.
func (p *pieces) run(end int, err error) {
	for i, call := range p.launch.Calls {
		if call >= p.span.FailedAt() {
			p.Nodes[i].Kernel, err = nil, nil
		}
	}
	if end == 0 {
		return
	}
	s := schedule.Plan(&p.Work, nil, schedule.Policy{Cut: schedule.Whole, Count: end, Options: p.launch.Program.Options})
	piece := &s.Launches[0]
	mayUnfuse := len(piece.Nodes) == 1 && piece.Exact.Kernels[0].Unfused != nil
	if (err == nil || mayUnfuse && fault.KindOf(err) == fault.OutOfMemory) && !piece.IsIdle() {
		err = p.runPiece(piece)
	}
	switch {
	case err != nil && len(piece.Nodes) > 1:
		p.run(piece.Nodes[len(piece.Nodes)/2], nil)
		p.run(end, nil)
		return
	case err != nil:
		p.span.Fail(p.launch.Calls[piece.Nodes[0]], err)
	}
	for i := range end {
		p.Nodes[i].Kernel = nil
	}
	p.ends = append(p.ends, end)
	p.free(func(id program.ID) bool { return !s.Outlasts(id) })
}

// runPiece binds a piece to cells, and runs it. It donates nothing.
func (p *pieces) runPiece(planned *schedule.Launch) error {
	whole := p.launch
	inputs, _, _ := whole.Program.Bytes()
	_, outputs, _ := planned.Program.Bytes()
	piece := &outcome.Launch{Program: planned.Program, Numbers: planned.Numbers, Bytes: whole.OtherBytes + inputs + p.held + outputs}
	for _, id := range planned.Inputs {
		if int(id) < len(whole.Inputs) {
			piece.Inputs = append(piece.Inputs, whole.Inputs[id])
		} else {
			piece.Inputs = append(piece.Inputs, p.made[id])
		}
	}
	for _, t := range planned.Program.Results {
		piece.Outputs = append(piece.Outputs, (&tape.Cell{Type: t}).Hold())
	}
	for _, i := range planned.Nodes {
		piece.MayFail = append(piece.MayFail, whole.MayFail[p.firstChecks[i]:p.firstChecks[i+1]]...)
		piece.Collective = cmp.Or(piece.Collective, p.Nodes[i].Kernel.Collective)
	}
	flags := make([]byte, len(piece.MayFail))
	if err := p.runOrUnfuse(piece, flags); err != nil {
		return err
	}
	for i, id := range planned.Outputs {
		p.made[id] = piece.Outputs[i]
	}
	for _, i := range planned.Nodes {
		flags = flags[copy(p.flags[p.firstChecks[i]:p.firstChecks[i+1]], flags):]
	}
	p.held += outputs
	return nil
}

// runOrUnfuse runs a link of a capture that does not fit as the kernels that it was made of, all or none.
func (p *pieces) runOrUnfuse(piece *outcome.Launch, flags []byte) error {
	err := p.runner(piece, flags)
	if err == nil || fault.KindOf(err) != fault.OutOfMemory {
		return err
	}
	inner := *piece
	if inner.Program, inner.Numbers = piece.Program.Unfused(piece.Numbers); inner.Program == nil {
		return err
	}
	inputs, outputs, _ := piece.Program.Bytes()
	inner.OtherBytes, inner.Calls = piece.Bytes-inputs-outputs, slices.Repeat([]tape.Position{1}, len(inner.Program.Kernels))
	found, err := runAllInPieces(&inner, p.runner, nil)
	copy(flags, found)
	return err
}

func (p *pieces) free(matches func(program.ID) bool) {
	for id, cell := range p.made {
		if matches(id) {
			p.held -= cell.Type.Bytes()
			cell.Release()
			delete(p.made, id)
		}
	}
}

// finish hands over the buffers that outlast the launch, and returns its flags.
func (p *pieces) finish() []byte {
	l := p.launch
	for i, id := range p.outputs {
		if cell := p.made[id]; cell != nil {
			l.Outputs[i].Buffer = cell.Buffer
			delete(p.made, id)
		} else {
			l.Outputs[i].Err = p.span.Failure().Err
		}
	}
	for _, o := range l.Overwritten {
		if cell := p.made[o.ID]; cell != nil && p.span == l.Batch.Span {
			l.Batch.AddSpare(o.Value, cell)
			delete(p.made, o.ID)
		}
	}
	p.free(func(program.ID) bool { return true })
	return p.flags
}

// admitPiece is the runner of a rehearsal.
func (q *Queue) admitPiece(piece *outcome.Launch, _ []byte) error {
	if err := q.stopped(); err != nil {
		return err
	}
	entry, _, stale := q.compiler.Get(piece.Program)
	defer entry.Release()
	_, err := q.admit(piece, entry)
	return cmp.Or(stale, err)
}

// runner returns the real one. first is the meeting that has been held for the first collective, if any has.
func (q *Queue) runner(first *kernel.Meeting) runner {
	return func(piece *outcome.Launch, flags []byte) error {
		entry, _, stale := q.compiler.Get(piece.Program)
		isAbandoned := false
		defer func() {
			// The plugin may still be running an abandoned executable.
			if !isAbandoned {
				entry.Release()
			}
		}()
		executable, err := q.admit(piece, entry)
		if err := cmp.Or(stale, err); err != nil {
			return err
		}
		var meeting *kernel.Meeting
		if piece.Collective != nil {
			if meeting, first = first, nil; meeting == nil {
				if meeting, err = meet(piece, piece.Offer()); err != nil {
					return err
				}
			}
		}
		q.count(piece, entry)
		e, err := q.execute(piece, executable)
		if err != nil {
			return err
		}
		defer e.flags.Release()
		if isAbandoned, err = q.awaitExecution(e, meeting); err == nil && len(flags) > 0 {
			err = e.readFlags(flags)
		}
		for i := 0; err != nil && i < len(piece.Outputs); i++ {
			piece.Outputs[i].Buffer.Destroy()
			piece.Outputs[i].Buffer = pjrt.Buffer{}
		}
		return err
	}
}
