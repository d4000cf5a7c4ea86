package dispatch

import (
	"errors"
	"maps"
	"slices"
	"time"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/collective"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/tensor"
)

var collectiveKind = graph.NewOpKind("collective", false, false)

// groupCall is what an exchange is remembered under. No id is ever given to a second group.
type groupCall struct {
	group int
	collective.Call
}

var groupCalls canon.Encoder[groupCall]

// region is a device's place in the blocks whose collectives join the programs around them.
type region struct {
	// promises counts the spmd_safe blocks. graphs counts the compiled graphs, in which ranks may differ.
	promises, graphs int
	// group is that of the collectives that may be pending.
	group *collective.Group
}

// groupTable holds the process groups, and the kernels of their collectives.
type groupTable struct {
	open      map[int]*collective.Group
	last      int
	exchanges memo.Table[collective.Lowered]
	verifies  bool
	// regions has one for each device.
	regions []region
	// hasExchanged says that data has been exchanged with other ranks. A barrier exchanges none.
	hasExchanged bool
	// abandoned holds the groups that were left while a wait was still under way.
	abandoned []*collective.Group
	// failedSends is what Drain has found.
	failedSends error
	// key is reused from call to call.
	key []byte
}

func newGroupTable(devices int, verifies bool) groupTable {
	return groupTable{
		open: map[int]*collective.Group{}, exchanges: memo.New[collective.Lowered](maxSignatures, nil),
		verifies: verifies, regions: make([]region, devices),
	}
}

func (t *groupTable) add(group *collective.Group) (id int) {
	t.last++
	t.open[t.last] = group
	return t.last
}

// lowered builds the kernels of a call on an open group, once.
func (t *groupTable) lowered(id int, call collective.Call) collective.Lowered {
	t.key = groupCalls.Append(t.key[:0], &groupCall{id, call})
	l, known := t.exchanges.Get(t.key)
	if !known {
		l = t.open[id].Lower(&call)
		t.exchanges.Put(t.key, l)
	} else if t.verifies && !l.Matches(t.open[id].Lower(&call)) {
		panic(fault.Stale("exchange for %s", call.Name))
	}
	return l
}

// join replies with a new group's id.
func (e *Engine) join(request *Request, d *device.Device, reply *Reply) (err error) {
	words := (&decoder{}).reset(request.Words)
	record, ranks := words.take(abi.JoinWords), words.ints()
	rank, timeout := record[abi.JoinRank], time.Duration(record[abi.JoinTimeoutMS])*time.Millisecond
	group := collective.Alone(rank, slices.Clone(ranks))
	if request.Peers != nil {
		if record[abi.JoinIsLate] != 0 {
			group = collective.JoinLate(request.Peers, rank, len(ranks), d.Hardware.ID, timeout)
		} else if group, err = collective.Join(request.Peers, rank, len(ranks), d.Hardware.ID, e.runtime.Platform != "cpu", timeout); err != nil {
			return err
		}
		group.Comparisons = &e.runtime.Counters.Comparisons
	}
	e.locked(func() { reply.add(e.groups.add(group)) })
	return nil
}

// leave waits until the shim's peers are no longer needed. The failures of launches stay for a read.
func (e *Engine) leave(request *Request, d *device.Device, reply *Reply) error {
	var group *collective.Group
	e.locked(func() {
		group = e.groups.open[request.Words[0]]
		delete(e.groups.open, request.Words[0])
		d.FlushAll()
	})
	_ = d.Idle().Wait(never)
	if group != nil {
		_ = group.Drain()
	}
	if group == nil || !group.IsInUse() {
		reply.add(0)
		return nil
	}
	e.locked(func() { e.groups.abandoned = append(e.groups.abandoned, group) })
	reply.add(1)
	return nil
}

// hasAbandonedWaits reports whether Gloo or the plugin is still waiting for a rank that will not come.
func (e *Engine) hasAbandonedWaits() bool {
	var groups []*collective.Group
	e.locked(func() { groups = slices.AppendSeq(slices.Clone(e.groups.abandoned), maps.Values(e.groups.open)) })
	return slices.ContainsFunc(groups, (*collective.Group).IsInUse)
}

func never() bool { return false }

// drainGroups lets the collectives that other ranks count on end, and returns the sends that failed.
func (e *Engine) drainGroups() (err error) {
	for _, d := range e.runtime.Devices {
		_ = d.AfterCollectives().Wait(never)
	}
	var groups []*collective.Group
	e.locked(func() { groups = slices.Collect(maps.Values(e.groups.open)) })
	for _, group := range groups {
		err = errors.Join(err, group.Drain())
	}
	return err
}

// MarkRegion enters or leaves a block in which every rank runs the same ops.
func (e *Engine) MarkRegion(index int, enters bool) error {
	return e.mark(index, enters, func(r *region) *int { return &r.promises })
}

// MarkGraph enters or leaves a compiled graph that has collectives.
func (e *Engine) MarkGraph(index int, enters bool) error {
	return e.mark(index, enters, func(r *region) *int { return &r.graphs })
}

func (e *Engine) mark(index int, enters bool, depthIn func(*region) *int) error {
	d, err := e.runtime.Device(index)
	if err != nil {
		return err
	}
	e.locked(func() {
		r := &e.groups.regions[index]
		depth := depthIn(r)
		wasInside := *depth > 0
		if enters {
			*depth++
		} else {
			*depth--
		}
		if wasInside != (*depth > 0) {
			d.FlushAll()
			r.group, d.IsTentative = nil, r.promises == 0
		}
	})
	return nil
}

// post replies with the messages of send and recv that the shim is to start now.
func (e *Engine) post(request *Request, reply *Reply) error {
	e.lock.Lock()
	defer e.lock.Unlock()
	record := request.Words
	group, peer, id := e.groups.open[record[abi.PostGroup]], record[abi.PostPeer], record[abi.PostMessage]
	if group == nil {
		return fault.New(fault.Runtime, "send, recv or a batch was used on a process group that has been destroyed")
	}
	var due []int
	switch record[abi.PostAction] {
	case abi.AddSend:
		due = group.AddSend(id, peer)
	case abi.AddReceive:
		due = group.AddReceive(id, peer)
	case abi.AwaitReceive:
		due = group.AwaitReceive(id, peer)
	case abi.BeginBatch:
		group.BeginBatch()
	case abi.EndBatch:
		due = group.EndBatch()
	}
	reply.addInts(due)
	return nil
}

func (e *Engine) collect(request *Request, d *device.Device) error {
	if request.Trace != 0 {
		return errors.New("a collective cannot be part of a decomposition")
	}
	if err := d.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	e.lock.Lock()
	defer e.lock.Unlock()
	words := e.decoder.reset(request.Words)
	record := words.take(abi.CollectWords)
	id, recorder := record[abi.CollectGroup], e.recorder(request, d)
	group := e.groups.open[id]
	call := collective.Call{
		Name: collective.NameOf(record[abi.CollectFunction]), Reduction: collective.Reduction(record[abi.CollectReduction]),
		Peer: record[abi.CollectPeer], Width: record[abi.CollectWidth],
	}
	if group == nil {
		return fault.New(fault.Runtime, "%s was called on a process group that has been destroyed", call.Name)
	}
	sides := words.args()
	var inputs, outputs []*tensor.View
	inputs, call.Inputs = viewsOf(call.Name, sides[0].Items, recorder)
	outputs, call.Outputs = viewsOf(call.Name, sides[1].Items, recorder)

	lowered := e.groups.lowered(id, call)
	if lowered.Exchange != nil {
		e.groups.hasExchanged = e.groups.hasExchanged || call.Name != "barrier"
		if c := e.captureOn(d); c != nil {
			c.collectives = append(c.collectives, captured{id, lowered.IsSymmetric})
			e.recordExchange(recorder, &lowered, inputs, outputs, false)
		} else {
			e.recordCollective(d, &e.groups.regions[request.Device], group, &lowered, inputs, outputs)
		}
	}
	return nil
}

// viewsOf returns the tensors of a list that have elements, and the types of all.
func viewsOf(name string, items []aten.Arg, recorder *graph.Recorder) (views []*tensor.View, types []hlo.Type) {
	for i := range items {
		view := items[i].View.Clone()
		if items[i].Kind != aten.Tensor || view.Storage.Recorder != recorder && !view.IsEmpty() {
			panic(fault.New(fault.Value, "%s takes dense tensors, all on the tpu device of its process group", name))
		}
		if err := view.CheckBounds(); err != nil {
			panic(err)
		}
		types = append(types, view.Type())
		if !view.IsEmpty() {
			views = append(views, &view)
		}
	}
	return views, types
}

// mayJoin reports whether a group's collectives can be a part of a larger program. A dry plan shows a TPU's programs.
func (e *Engine) mayJoin(group *collective.Group) bool {
	return !group.IsOnHost || group.IsAlone && e.runtime.IsDry
}

func (e *Engine) recordCollective(d *device.Device, r *region, group *collective.Group, l *collective.Lowered, inputs, outputs []*tensor.View) {
	joins := r.promises+r.graphs > 0 && l.IsSymmetric && e.mayJoin(group)
	// A check must have passed before the data behind it is sent, so it cannot share the program.
	if joins && (r.group != nil && r.group != group || d.HasChecks()) {
		d.Flush()
	}
	r.group = group
	e.recordExchange(&d.Recorder, l, inputs, outputs, !joins)
	e.runtime.Counters.Ops++
	d.EndOp(collectiveKind)
}

// recordExchange records a call's kernels. If it is alone, the exchange is cut out as a program of its own.
func (e *Engine) recordExchange(r *graph.Recorder, l *collective.Lowered, inputs, outputs []*tensor.View, isAlone bool) {
	var operands []*graph.Value
	for _, view := range inputs {
		operands = append(operands, e.accessor.Read(view))
	}
	if l.Pack != nil {
		operands = []*graph.Value{&r.Record(l.Pack, operands, nil)[0]}
	}
	if isAlone {
		operands[0].Retain()
		r.Flush()
	}
	results := r.Record(l.Exchange, operands, nil)
	exchanged := &results[0]
	if isAlone {
		operands[0].Release()
		if l.Unpack == nil && len(outputs) == 1 {
			exchanged.MayReplace(operands[0])
		}
	}
	// A whole tensor is written before the cut, so that the exchange may take its memory.
	if l.Unpack == nil && len(outputs) == 1 && outputs[0].IsReplacedBy(exchanged) {
		e.accessor.Write(outputs[0], exchanged)
		outputs = nil
	}
	exchanged.Retain()
	if isAlone {
		r.Flush()
	}
	if l.Unpack != nil {
		results = r.Record(l.Unpack, []*graph.Value{exchanged}, nil)
	}
	for i, view := range outputs {
		e.accessor.Write(view, &results[i])
	}
	exchanged.Release()
}
