package session

import (
	"errors"
	"maps"
	"slices"
	"time"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/collective"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

var collectiveKind = tape.NewOpKind("collective", false, false)

// groupCall is what an exchange is remembered under. No id is ever given to a second group.
type groupCall struct {
	group int
	collective.Call
}

var groupCalls canon.Encoder[groupCall]

// groups holds the process groups, and the kernels of their collectives.
type groups struct {
	core
	settings  *settings
	open      map[int]*collective.Group
	last      int
	exchanges memo.Table[collective.Lowered]
	// hasExchanged says that data has been exchanged with other ranks. A barrier exchanges none.
	hasExchanged bool
	// abandoned holds the groups that were left while a wait was still under way.
	abandoned []*collective.Group
	// failedSends is what Drain has found.
	failedSends error
	// key is reused from call to call.
	key []byte
}

// This only bounds the table's memory.
const maxExchanges = 1 << 14

func newGroups(c core, s *settings) *groups {
	return &groups{core: c, settings: s, open: map[int]*collective.Group{}, exchanges: memo.New[collective.Lowered](maxExchanges, nil)}
}

// lowered builds the kernels of a call on an open group, once.
func (t *groups) lowered(id int, call collective.Call) collective.Lowered {
	t.key = groupCalls.Append(t.key[:0], &groupCall{id, call})
	l, known := t.exchanges.Get(t.key)
	if !known {
		l = t.open[id].Lower(&call)
		t.exchanges.Put(t.key, l)
	} else if t.backend.Compiler.Verifies && !l.Matches(t.open[id].Lower(&call)) {
		panic(fault.Stale("exchange for %s", call.Name))
	}
	return l
}

// join replies with a new group's id.
func (t *groups) join(request *wire.Request, d *stream.Stream, reply *wire.Reply) (err error) {
	words := new(wire.Decoder).Reset(request.Words, nil)
	record, ranks := words.Take(abi.JoinWords), words.Ints()
	rank, timeout := record[abi.JoinRank], time.Duration(record[abi.JoinTimeoutMS])*time.Millisecond
	group := collective.Alone(rank, slices.Clone(ranks))
	if request.Peers != nil {
		if record[abi.JoinIsLate] != 0 {
			group = collective.JoinLate(request.Peers, rank, len(ranks), d.Queue.Hardware.ID, timeout)
		} else if group, err = collective.Join(request.Peers, rank, len(ranks), d.Queue.Hardware.ID, !t.backend.Compiler.Target.IsOnHost, timeout); err != nil {
			return err
		}
		group.Comparisons = &t.backend.Counters.Comparisons
	}
	t.backend.Locked(func() {
		t.last++
		t.open[t.last] = group
		reply.Add(t.last)
	})
	return nil
}

// leave waits until the shim's peers are no longer needed. The failures of launches stay for a read.
func (t *groups) leave(request *wire.Request, d *stream.Stream, reply *wire.Reply) {
	var group *collective.Group
	t.backend.Locked(func() {
		group = t.open[request.Words[0]]
		delete(t.open, request.Words[0])
		d.FlushAll()
	})
	_ = d.Queue.Idle().Wait(nil)
	if group != nil {
		_ = group.Drain()
	}
	isInUse := group != nil && group.IsInUse()
	if reply.AddBool(isInUse); isInUse {
		t.backend.Locked(func() { t.abandoned = append(t.abandoned, group) })
	}
}

// hasAbandonedWaits reports whether Gloo or the plugin is still waiting for a rank that will not come.
func (t *groups) hasAbandonedWaits() bool {
	var all []*collective.Group
	t.backend.Locked(func() { all = slices.AppendSeq(slices.Clone(t.abandoned), maps.Values(t.open)) })
	return slices.ContainsFunc(all, (*collective.Group).IsInUse)
}

// Drain lets the collectives that other ranks count on end. The device stays usable, for the script's own exit handlers.
func (t *groups) Drain() {
	for _, d := range t.backend.Streams {
		_ = d.Queue.AfterCollectives().Wait(nil)
	}
	var all []*collective.Group
	t.backend.Locked(func() { all = slices.Collect(maps.Values(t.open)) })
	for _, group := range all {
		t.failedSends = errors.Join(t.failedSends, group.Drain())
	}
}

// MarkRegion enters or leaves a block in which every rank runs the same ops.
func (t *groups) MarkRegion(index int, enters bool) error {
	return t.mark(index, enters, func(d *stream.Stream) *int { return &d.Promises })
}

// MarkGraph enters or leaves a compiled graph that has collectives.
func (t *groups) MarkGraph(index int, enters bool) error {
	return t.mark(index, enters, func(d *stream.Stream) *int { return &d.Graphs })
}

// mark cuts at both ends of an outermost block.
func (t *groups) mark(index int, enters bool, depthOf func(*stream.Stream) *int) error {
	d, err := t.backend.Stream(index)
	if err != nil {
		return err
	}
	t.backend.Lock()
	defer t.backend.Unlock()
	depth, next := depthOf(d), *depthOf(d)-1
	if enters {
		next = *depth + 1
	}
	if min(*depth, next) == 0 {
		d.FlushAll()
	}
	*depth = next
	return nil
}

// post replies with the messages of send and recv that the shim is to start now.
func (t *groups) post(request *wire.Request, reply *wire.Reply) error {
	record := request.Words
	group, peer, id := t.open[record[abi.PostGroup]], record[abi.PostPeer], record[abi.PostMessage]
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
	reply.AddInts(due)
	return nil
}

func (t *groups) collect(request *wire.Request, d *stream.Stream) error {
	if request.Trace != 0 {
		return errors.New("a collective cannot be part of a decomposition")
	}
	if err := d.Queue.Room().Wait(request.Interrupted); err != nil {
		return err
	}
	t.backend.Lock()
	defer t.backend.Unlock()
	words := t.ops.Decode(request)
	record := words.Take(abi.CollectWords)
	id, on := record[abi.CollectGroup], t.settings.recorder(request, d).On()
	group := t.open[id]
	call := collective.Call{
		Name: collective.NameOf(record[abi.CollectFunction]), Reduction: collective.Reduction(record[abi.CollectReduction]),
		Peer: record[abi.CollectPeer], Width: record[abi.CollectWidth],
	}
	if group == nil {
		return fault.New(fault.Runtime, "%s was called on a process group that has been destroyed", call.Name)
	}
	sides := words.Args()
	var inputs, outputs []*tensor.View
	inputs, call.Inputs = viewsOf(call.Name, sides[0].Items, on)
	outputs, call.Outputs = viewsOf(call.Name, sides[1].Items, on)

	lowered := t.lowered(id, call)
	if lowered.Exchange == nil {
		return nil
	}
	t.hasExchanged = t.hasExchanged || call.Name != "barrier"
	// A dry plan shows a TPU's programs, in which collectives do not go through the host.
	c, joining := t.captureOn(d), program.Call{}
	if mayJoin := !group.IsOnHost || group.IsAlone && d.Device == d.Dry; mayJoin && lowered.IsSymmetric {
		joining.Group, joining.IsApart = int32(id), c == nil && d.Promises+d.Graphs == 0
	}
	if c != nil {
		c.groups = append(c.groups, id)
		t.record(on, &lowered, inputs, outputs, joining, func() {})
		return nil
	}
	// Other ranks must see the collectives in the order of their calls.
	d.FlushOthers()
	d.Steps.GoOn()
	t.record(on, &lowered, inputs, outputs, joining, func() {
		if joining.Group == 0 || joining.IsApart {
			d.CutAll()
		}
	})
	t.backend.Counters.Ops++
	d.EndOp(collectiveKind)
	return nil
}

// viewsOf returns the tensors of a list that have elements, and the types of all.
func viewsOf(name string, items []aten.Arg, on *tape.Tape) (views []*tensor.View, types []hlo.Type) {
	for i := range items {
		view := items[i].View.Clone()
		if items[i].Kind != aten.Tensor || view.Storage.Tape != on && !view.IsEmpty() {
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

// record records a call's kernels. joining has the exchange's Group and IsApart, and cut comes before and after it.
func (t *groups) record(on *tape.Tape, l *collective.Lowered, inputs, outputs []*tensor.View, joining program.Call, cut func()) {
	var operands []*tape.Value
	for _, view := range inputs {
		operands = append(operands, t.ops.Accessor.Read(view))
	}
	if l.Pack != nil {
		operands = []*tape.Value{&on.Record(l.Pack, operands, nil)[0]}
	}
	operands[0].Retain()
	cut()
	results := on.Record(l.Exchange, operands, nil)
	exchanged, isWhole := &results[0], l.Unpack == nil && len(outputs) == 1
	operands[0].Release()
	if on.Last().Group, on.Last().IsApart = joining.Group, joining.IsApart; isWhole && (joining.Group == 0 || joining.IsApart) {
		exchanged.Replaces = operands[0]
	}
	// A whole tensor is written before the cut, so that the exchange may take its memory.
	if isWhole && outputs[0].IsReplacedBy(exchanged) {
		t.ops.Accessor.Write(outputs[0], exchanged)
		outputs = nil
	}
	exchanged.Retain()
	if cut(); l.Unpack != nil {
		results = on.Record(l.Unpack, []*tape.Value{exchanged}, nil)
	}
	for i, view := range outputs {
		t.ops.Accessor.Write(view, &results[i])
	}
	exchanged.Release()
}
