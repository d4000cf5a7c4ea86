package stream

import (
	"cmp"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/tape"
)

// bind carries a schedule out: it gives each launch its cells, and submits it.
func (s *Stream) bind(t *thread, planned *schedule.Schedule) {
	undivided := map[*program.Part]*outcome.Launch{}
	s.room.planned, s.room.donated = planned, nil
	defer func() { s.room.planned, s.room.donated = nil, nil }()
	for i := range planned.Launches {
		p := &planned.Launches[i]
		if p.IsIdle() {
			dropAll(t, p.Nodes)
			continue
		}
		l := s.launchOf(t, p)
		l.Failure, planned.Err = planned.Err, nil
		if whole := p.Undivided; whole != nil && undivided[whole] == nil {
			undivided[whole] = &outcome.Launch{Program: whole.Program, Exact: whole.Program, Note: "its ops run one by one"}
			for _, node := range whole.Nodes {
				undivided[whole].Sites = append(undivided[whole].Sites, t.Nodes[node].Site)
			}
		}
		l.Undivided = undivided[p.Undivided]
		inputs, outputs := pick(&s.inputs, s.work.Values, p.Inputs), pick(&s.outputs, s.work.Values, p.Outputs)
		s.bindInputs(t, l, inputs)
		isNew, _ := s.makeRoomFor(t, l, inputs)
		s.bindOutputs(l, outputs)
		s.remember(t, l, inputs, outputs)
		dropAll(t, p.Nodes)
		for _, v := range outputs {
			v.Release()
		}
		s.submit(t, l, isNew)
		clear(inputs)
		clear(outputs)
	}
	s.bindDownloads(t, planned.Count)
}

// pick fills a list that is reused with the values of some IDs.
func pick(list *[]*tape.Value, values []*tape.Value, ids []program.ID) []*tape.Value {
	*list = (*list)[:0]
	for _, id := range ids {
		*list = append(*list, values[id])
	}
	return *list
}

// between submits launches that belong to no schedule. All of the thread's work must have been cut.
func (s *Stream) between(t *thread, submit func()) { t.Cut(0, t.Transaction != 0, submit) }

func dropAll(t *thread, nodes []int) {
	for _, i := range nodes {
		t.Nodes[i].Drop()
	}
}

// launchOf returns a launch that has no cells yet.
func (s *Stream) launchOf(t *thread, p *schedule.Launch) *outcome.Launch {
	l := &outcome.Launch{
		Program: p.Program, Exact: p.Exact, Note: p.Note, Numbers: p.Numbers, IsTentative: s.Promises == 0,
		Sites: make([]int32, len(p.Nodes)), Calls: make([]tape.Position, len(p.Nodes)),
	}
	overwritten, next := p.Overwritten, program.ID(len(p.Inputs))
	if len(overwritten) > 0 {
		l.Overwritten = make([]outcome.Overwritten, 0, len(overwritten))
	}
	for position, i := range p.Nodes {
		n, first := &t.Nodes[i], s.work.Nodes[i].First
		l.Sites[position], l.Calls[position], l.MayFail = n.Site, n.At, append(l.MayFail, n.MayFail...)
		if l.Collective == nil {
			l.Collective = n.Kernel.Collective
		}
		if n.IsApart {
			l.Group = n.Group
		}
		for ; len(overwritten) > 0 && overwritten[0] >= first && overwritten[0] < s.work.Nodes[i].End(); overwritten = overwritten[1:] {
			l.Overwritten = append(l.Overwritten, outcome.Overwritten{ID: next + overwritten[0] - first, Value: s.work.Values[overwritten[0]]})
		}
		next += program.ID(len(n.Outputs))
	}
	return l
}

// bindInputs hands a launch its inputs, computed again if they were dropped, and padded as its program needs them.
func (s *Stream) bindInputs(t *thread, l *outcome.Launch, values []*tape.Value) {
	var err error
	if s.Memory.Dropped > 0 && !l.Recomputes {
		err = s.restore(t, values, slices.Min(l.Calls))
	}
	l.Inputs = make([]*tape.Cell, len(values))
	for i, v := range values {
		wanted := l.Program.Inputs[i]
		if !v.IsDropped() {
			if v.Cell.HeldBackBy != t.Thread {
				s.issueHeldBack(v.Cell)
			}
			if !v.Cell.Type.Equal(wanted) {
				s.repad(t, v, wanted, l)
			}
			v.Cell.Age()
		}
		l.Inputs[i], l.OtherBytes = cellOf(v, wanted, err).Use(), l.OtherBytes-s.Memory.SizeOf(wanted)
	}
}

// cellOf returns a value's cell. One that is still dropped gets a stand-in, which fails the call that takes it.
func cellOf(v *tape.Value, wanted hlo.Type, why error) *tape.Cell {
	if v.IsDropped() {
		return &tape.Cell{Type: wanted, Err: why}
	}
	return v.Cell
}

// bindOutputs gives a launch's outputs new cells, and retains each value.
func (s *Stream) bindOutputs(l *outcome.Launch, values []*tape.Value) {
	l.Outputs, l.OtherBytes = make([]*tape.Cell, len(values)), l.OtherBytes+s.Memory.Held
	cells, donatedBytes := make([]tape.Cell, len(values)), 0
	for i, v := range values {
		cells[i].Type, cells[i].IsFromHost = l.Program.Results[i], l.RunsOnHost()
		v.Retain()
		s.Memory.Occupy(v, &cells[i])
		l.Outputs[i] = cells[i].Hold()
	}
	for _, d := range l.Program.Donations {
		donatedBytes += s.Memory.SizeOf(cells[d.Output].Type)
	}
	l.Bytes, s.Memory.Allocated = s.Memory.Held-donatedBytes, s.Memory.Allocated-donatedBytes
	s.Memory.Peak = max(s.Memory.Peak, l.Bytes)
}

// submit runs in the middle of a cut, so it lets no panic through. isNew says that the launch has had its program built already.
func (s *Stream) submit(t *thread, l *outcome.Launch, isNew bool) {
	l.Allocated = s.Memory.Allocated
	t.Add(l)
	to := s.Device
	if l.Recomputes {
		// A dry run leaves the tensors from before it their values.
		to = s.Queue
	}
	submitted := to.Submit(l)
	if submitted.Compiles = submitted.Compiles || isNew; l.Program != nil {
		s.backend.Counters.launches++
		l.Failure = cmp.Or(l.Failure, fault.Catch(func() { s.backend.Observe(l, submitted) }))
	}
}

// A batch is uploaded before it is known how its first program will want it padded. To pad it on the device would take
// a compile for each exact size, which is what padding is there to avoid. So the host keeps a copy of what may be a
// batch until its first launch, and uploads that again with the padding.
const (
	// Uploads up to this size are kept before any has had to be padded. To copy one costs less than its upload does.
	smallUploadBytes = 64 << 10
	maxHostCopyBytes = 64 << 20
)

// AdoptUpload returns the value of a cell that has been filled from data on the host, as a result of the given call.
func (s *Stream) AdoptUpload(c *tape.Cell, data []byte, made tape.Stamp) *tape.Value {
	v, t := s.Adopt(c, made), c.Type
	if c.IsFromHost = true; c.IsSkipped {
		return v
	}
	// Bytes are seldom indices, and often a model's weights.
	if t.DType.IsInteger() && t.DType.Size() > 1 {
		bounds := hlo.BoundsOf(t.DType, data)
		v.Bounds = &bounds
	}
	if (len(data) <= smallUploadBytes || s.backend.History.PadsUploadsLike(t, s.Steps.Now())) && s.Memory.InHostCopies+len(data) <= maxHostCopyBytes {
		c.HostCopy, s.Memory.InHostCopies = slices.Clone(data), s.Memory.InHostCopies+len(data)
	}
	return v
}

// repad moves a value to a cell with the padding that a launch needs.
func (s *Stream) repad(t *thread, v *tape.Value, wanted hlo.Type, user *outcome.Launch) {
	from := v.Cell.Use()
	l := &outcome.Launch{Inputs: []*tape.Cell{from}, Uploaded: from.HostCopy}
	switch {
	case user.RunsOnHost():
	case from.IsFromHost:
		s.backend.History.NotePaddedUpload(wanted, s.Steps.Now())
	default:
		// Programs have been compiled for both of these sizes, so a loop that settles has few such pairs.
		b := kernel.Builder{Label: kernel.Label{Name: "a change of padding"}}
		l.Program = program.Of(b.Kernel(b.Input(kernel.Operand, from.Type).Resize(wanted.Dims)))
		l.Exact, l.Sites, l.Note = l.Program, user.Sites[:1], b.Label.Name
	}
	s.Memory.Occupy(v, &tape.Cell{Type: wanted})
	from.Vacate()
	l.Outputs = []*tape.Cell{v.Cell.Hold()}
	s.submit(t, l, false)
}
