package graph

import (
	"slices"
)

// A launch may be unable to run as a whole: its program does not compile or fit, or some of its calls are void.
// Nothing has been donated by then. Its other calls run in pieces, and a piece that fails is halved until one
// kernel is to blame.

// Runner runs the pieces of a launch.
type Runner interface {
	// Run runs a piece to its end, gives its outputs their buffers, and returns its verdict.
	Run(piece *Launch) (verdict []byte, err error)
}

// Rehearse finds pieces in which the launch's calls can run, and returns the number of kernels in each. admit says whether
// a piece compiles and fits, and wholeErr, if set, is why the whole does not. A call that fits in no piece is failed.
func (l *Launch) Rehearse(admit func(piece *Launch) error, wholeErr error) (sizes []int) {
	s := newSalvage(l, l.Batch.Span, rehearsal(admit))
	s.run(s.calls, wholeErr)
	return s.sizes
}

type rehearsal func(*Launch) error

func (admit rehearsal) Run(piece *Launch) ([]byte, error) {
	return make([]byte, len(piece.MayFail)), admit(piece)
}

// RunInPieces runs the calls that are not void, at first in pieces of the given sizes, and returns the launch's verdict.
func (l *Launch) RunInPieces(runner Runner, sizes []int) (verdict []byte) {
	s := newSalvage(l, l.Batch.Span, runner)
	s.runBy(sizes)
	return s.finish()
}

// RunAllInPieces is RunInPieces for a launch that is never void. If it fails, the launch is as it was, and may be tried again.
func (l *Launch) RunAllInPieces(runner Runner, sizes []int) (verdict []byte, err error) {
	s := newSalvage(l, &Span{}, runner)
	if s.runBy(sizes); s.span.FailedAt() == Never {
		return s.finish(), nil
	}
	s.freeAll()
	return nil, s.span.failure.Load().Err
}

func (s *salvage) runBy(sizes []int) {
	calls := s.calls
	for _, size := range sizes {
		s.run(calls[:size], nil)
		calls = calls[size:]
	}
	s.run(calls, nil)
}

// Apart runs a tentative launch whose ranks differ. Each collective is a piece of its own, as it is in eager code.
func (l *Launch) Apart(runner Runner) (verdict []byte) {
	s := newSalvage(l, l.Batch.Span, runner)
	kernelOf := func(c *call) *Kernel { return l.Program.Kernels[c.index] }
	for _, calls := range apart(s.calls, kernelOf) {
		if kernelOf(calls[0]).Collective != nil {
			// The other ranks count on it, whether or not this one uses its result.
			s.values[calls[0].outputs[0]].isKept = true
		}
		s.run(calls, nil)
	}
	return s.finish()
}

// finish hands over the buffers that outlast the launch.
func (s *salvage) finish() []byte {
	l := s.launch
	for i, r := range l.Program.outputs {
		if v := s.values[r]; v.isOwned {
			l.Outputs[i].Buffer, v.isOwned = v.cell.Buffer, false
		} else {
			l.Outputs[i].Err = s.span.failure.Load().Err
		}
	}
	for _, o := range l.overwritten {
		if v := s.values[o.ref]; v.isOwned && s.span == l.Batch.Span {
			l.Batch.addSpare(o.value, v.cell)
			v.isOwned = false
		}
	}
	s.freeAll()
	return s.verdict
}

func (s *salvage) freeAll() {
	for _, v := range s.values {
		s.free(v)
	}
}

type salvage struct {
	launch *Launch
	// span says which calls are void, and is told of each that fails.
	span   *Span
	runner Runner
	calls  []*call
	values map[ref]*piecewise
	// held is the memory of the launch's inputs and of what the pieces have made so far.
	held    int
	verdict []byte
	// sizes counts the kernels, void or not, of each piece that has been dealt with.
	sizes []int
}

// call is one kernel of the launch, with its share of the launch's lists.
type call struct {
	index             int
	operands, outputs []ref
	numbers           []byte
	firstCheck        int
}

// piecewise is one value of the launch.
type piecewise struct {
	cell *Cell
	// uses counts the operands of the calls that are yet to be run or given up.
	uses int
	// isKept marks the launch's outputs and the values that they overwrite, and isOwned a cell that a piece has made.
	isKept, isOwned bool
}

func newSalvage(l *Launch, span *Span, runner Runner) *salvage {
	p := l.Program
	s := &salvage{verdict: make([]byte, len(l.MayFail)), launch: l, span: span, runner: runner, values: map[ref]*piecewise{}}
	for i, cell := range l.Inputs {
		s.values[ref(-i-1)] = &piecewise{cell: cell}
		s.held += cell.Type.Bytes()
	}
	operands, numbers, last, checks := p.operands, l.Numbers[4*p.variables:], ref(0), 0
	for index, kernel := range p.Kernels {
		count, bytes := kernel.operandCount(), kernel.bytesOfNumbers()
		c := &call{index: index, operands: operands[:count], numbers: numbers[:bytes], firstCheck: checks}
		operands, numbers, checks = operands[count:], numbers[bytes:], checks+len(kernel.Checks)
		for _, r := range c.operands {
			if !s.isVoid(c) {
				s.values[r].uses++
			}
		}
		for range kernel.Outputs {
			last++
			c.outputs, s.values[last] = append(c.outputs, last), &piecewise{}
		}
		s.calls = append(s.calls, c)
	}
	for _, r := range p.outputs {
		s.values[r].isKept = true
	}
	for _, o := range l.overwritten {
		s.values[o.ref].isKept = true
	}
	return s
}

func (s *salvage) isVoid(c *call) bool {
	return s.launch.Calls[c.index] >= s.span.FailedAt()
}

func (k *Kernel) operandCount() (count int) {
	for _, role := range k.Roles {
		if role == Operand {
			count++
		}
	}
	return count
}

// bytesOfNumbers returns the kernel's share of a launch's numbers.
func (k *Kernel) bytesOfNumbers() (bytes int) {
	for _, size := range k.numberBytes {
		bytes += size
	}
	return bytes
}

// run tries some calls as one piece, unless that is already known to fail with err.
func (s *salvage) run(calls []*call, err error) {
	live := slices.DeleteFunc(slices.Clone(calls), s.isVoid)
	if err == nil || len(live) < len(calls) {
		err = s.runPiece(live)
	}
	if err != nil && len(live) > 1 {
		half := slices.Index(calls, live[len(live)/2])
		s.run(calls[:half], nil)
		s.run(calls[half:], nil)
		return
	}
	s.sizes = append(s.sizes, len(calls))
	for _, c := range live {
		if err != nil {
			s.span.Fail(s.launch.Calls[c.index], err)
		}
		for _, r := range c.operands {
			v := s.values[r]
			if v.uses--; v.uses == 0 && !v.isKept {
				s.free(v)
			}
		}
	}
}

func (s *salvage) free(v *piecewise) {
	if v.isOwned {
		s.held -= v.cell.Type.Bytes()
		v.cell.Release()
		v.isOwned = false
	}
}

func (s *salvage) runPiece(calls []*call) error {
	piece, made := s.pieceOf(calls)
	if len(piece.Outputs)+len(piece.MayFail) == 0 {
		return nil
	}
	verdict, err := s.runner.Run(piece)
	if err != nil {
		return err
	}
	for i, r := range made {
		v := s.values[r]
		v.cell, v.isOwned = piece.Outputs[i], true
		s.held += v.cell.Type.Bytes()
	}
	for _, c := range calls {
		count := len(s.launch.Program.Kernels[c.index].Checks)
		verdict = verdict[copy(s.verdict[c.firstCheck:][:count], verdict):]
	}
	return nil
}

// pieceOf returns the launch of some calls, and the value behind each of its outputs. It donates nothing.
func (s *salvage) pieceOf(calls []*call) (piece *Launch, made []ref) {
	whole := s.launch.Program
	p := &Program{dataflow: &dataflow{variables: whole.variables}, Options: whole.Options}
	piece = &Launch{Program: p, Numbers: slices.Clone(s.launch.Numbers[:4*p.variables]), Bytes: s.launch.OtherBytes + s.held}
	renamed, usesWithin, last := map[ref]ref{}, map[ref]int{}, ref(0)
	for _, c := range calls {
		for _, r := range c.operands {
			if renamed[r] == 0 {
				cell := s.values[r].cell
				piece.Inputs, p.Inputs = append(piece.Inputs, cell), append(p.Inputs, cell.Type)
				renamed[r] = ref(-len(p.Inputs))
			}
			p.operands = append(p.operands, renamed[r])
			usesWithin[r]++
		}
		for _, r := range c.outputs {
			last++
			renamed[r] = last
		}
		kernel := whole.Kernels[c.index]
		p.Kernels, piece.Numbers = append(p.Kernels, kernel), append(piece.Numbers, c.numbers...)
		piece.MayFail = append(piece.MayFail, s.launch.MayFail[c.firstCheck:][:len(kernel.Checks)]...)
		if whole.scopes != nil {
			p.scopes = append(p.scopes, whole.scopes[c.index])
		}
	}
	for _, c := range calls {
		for _, r := range c.outputs {
			if v := s.values[r]; v.isKept || v.uses > usesWithin[r] {
				made, p.outputs = append(made, r), append(p.outputs, renamed[r])
			}
		}
	}
	p.seal()
	if piece.Collective = collectiveOf(p.Kernels); piece.Collective != nil {
		p.devices = piece.Collective.Devices()
	}
	for _, t := range p.results {
		piece.Outputs = append(piece.Outputs, (&Cell{Type: t}).Hold())
		piece.Bytes += t.Bytes()
	}
	return piece, made
}
