package graph

import (
	"slices"
	"sync"
	"sync/atomic"
)

// Batch is the launches of one cut, or of a whole step. One call may be spread over several of them, and a buffer that one
// has been donated is gone. So the device makes sure that all of them can run before it issues the first.
type Batch struct {
	// Span is nil for a launch that is no call's, such as a parcel.
	Span     *Span
	Launches []*Launch
	// Its calls lie from First to Last.
	First, Last Position
	// IsOneCall marks a step or a replay.
	IsOneCall bool
	// IsDoubtful says that a verdict must be read to know whether its calls have failed.
	IsDoubtful bool
	// InBackward says that it was cut from a backward pass.
	InBackward bool
	// HasFailed says that a launch has failed after it was issued. The device sets it before End.
	HasFailed bool

	// writes keep the buffers that its calls have overwritten. Whoever sets isClaimed releases them.
	writes    []write
	isClaimed atomic.Bool
	// spares holds the overwritten values that were computed only because a launch ran in pieces.
	spares     map[*Value]*Cell
	sparesLock sync.Mutex
	isJudged   atomic.Bool
	// The rest needs the recording lock. isQueued says that the device has launches of it to run, and isOver that it
	// and all earlier batches of its thread are known to have been judged.
	isQueued, isOver bool
}

// End says that the batch's launches have ended. Unless its writes may have to be undone, it frees what they overwrote.
func (b *Batch) End() {
	if b.Span != nil && !b.HasFailed && b.Span.FailedAt() > b.Last && !b.isClaimed.Swap(true) {
		b.release()
	}
}

// MarkJudged says that the last of its launches has been judged.
func (b *Batch) MarkJudged() { b.isJudged.Store(true) }

func (b *Batch) release() {
	for i := range b.writes {
		if cell := b.writes[i].cell; cell != nil {
			cell.Release()
		}
	}
	b.sparesLock.Lock()
	defer b.sparesLock.Unlock()
	for _, cell := range b.spares {
		cell.Release()
	}
	b.writes, b.spares = nil, nil
}

func (b *Batch) addSpare(v *Value, c *Cell) {
	b.sparesLock.Lock()
	defer b.sparesLock.Unlock()
	if b.spares == nil {
		b.spares = map[*Value]*Cell{}
	}
	b.spares[v] = c
}

// cutAt launches the pending nodes before the last of some ends as one batch, and begins a program at each other end.
func (r *Recorder) cutAt(isOneCall bool, ends ...int) {
	j, count := r.own(), ends[len(ends)-1]
	nodes := r.nodes[:count]
	r.collectivesLeft = 0
	for i := range nodes {
		if nodes[i].kernel.Collective != nil && (isOneCall || j.step != 0) {
			r.collectivesLeft++
		}
	}
	if r.collectivesLeft > 0 {
		// Whether the other ranks come cannot be known in advance, so nothing before a collective may be for good.
		r.issueEarly(j)
	}
	if j.open == nil {
		j.open = &Batch{Span: j.span, First: Never}
	}
	b, kept := j.open, len(j.open.writes)
	b.IsOneCall, b.InBackward = isOneCall || j.step != 0, r.InBackward
	r.decideWrites(j, count)

	r.dropped = r.dropped[:0]
	for i := range nodes {
		if nodes[i].dead {
			r.dropped = append(r.dropped, nodes[i].outputs)
		}
	}
	begin := 0
	for _, end := range ends {
		for _, nodes := range r.byTensor(withoutDead(nodes[begin:end])) {
			for len(nodes) > 0 {
				together := beforePatch(nodes)
				r.launch(nodes[:together])
				nodes = nodes[together:]
			}
		}
		begin = end
	}
	r.cuts++
	// A dead value shares its chunk with others. If it kept what it replaced, chunks would form an endless chain.
	for _, outputs := range r.dropped {
		for i := range outputs {
			outputs[i].replaces = nil
		}
	}
	r.nodes, r.heldBytes = slices.Delete(r.nodes, 0, count), 0
	for i := range b.writes[kept:] {
		// No launch of the batch has been issued, so each cell that one of them fills is still held.
		if w := &b.writes[kept+i]; w.cell == nil && w.old != nil && w.old.cell != nil {
			w.cell = w.old.cell.Hold()
		}
	}
	j.calls++
	if j.step == 0 {
		r.issue(j)
	}
}

// submit adds a launch to the batch of the present thread.
func (r *Recorder) submit(launch *Launch) {
	launch.Batch = r.journal.open
	launch.Batch.Launches = append(launch.Batch.Launches, launch)
	if r.journal.step != 0 {
		r.journal.holdBack(launch)
	}
	r.Submit(launch)
}

// issue hands a journal's open batch to the device.
func (r *Recorder) issue(j *journal) {
	b := j.open
	if b == nil {
		return
	}
	j.open = nil
	b.isQueued = r.Issue != nil && len(b.Launches) > 0 && r.Issue(b)
	j.batches = append(j.batches, b)
	j.trim()
	j.isFull = j.retainedBytes+j.unqueuedBytes() > r.mostRetainedBytes() || max(len(j.retained), len(j.batches)) > maxUnsettled
}
