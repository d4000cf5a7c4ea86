package stream

import (
	"fmt"
	"os"
	"slices"

	"github.com/dustin/go-humanize"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/recompute"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/tape"
)

// This file makes a step fit. Before each launch it has enough values dropped, and those that the launch takes computed again.

// RecomputeVariable lets the user turn that off.
const RecomputeVariable = "TORCH_TPU_RECOMPUTE"

const (
	// A launch whose results take less than this share of the memory is not remembered, so a small model pays nothing. It is not tuned.
	leastRememberedShare = 1 << 12
	// In a pass that does not fit, a program keeps at most this share of the memory that is left for the pass. It was chosen
	// on the Llama and the ResNet-50 of the benchmarks.
	programShare = 4
)

type room struct {
	launches *recompute.Launches
	// kept counts the launches under way that need each value.
	kept map[*tape.Value]int
	// planned is the schedule that is being bound, if any is. donated is found from it when it is first needed.
	planned *schedule.Schedule
	donated map[*tape.Value]bool
	// These sum up the launches since the last backward pass, for the first announcement.
	work, recomputedWork, recomputedBytes int
}

// Reserve panics if new storages are sure not to fit on the device. With mayWait, that is not known before they are launched.
func (s *Stream) Reserve(bytes int, mayWait bool) {
	held := s.Memory.InStorages
	if bytes <= s.Device.Spare(held) || bytes <= 0 {
		return
	}
	if s.own.isTight = s.IsInPass() || mayWait; mayWait {
		return
	}
	if s.backend.Recomputes && (s.IsInPass() || s.Memory.Dropped > 0) {
		held -= s.Memory.InPasses
	} else {
		for _, t := range s.threads {
			held -= t.FusibleBytes()
		}
	}
	err := s.Device.Reserve(bytes, held)
	if t := s.own; err != nil && t.Calls > t.awaited && t.Transaction == 0 {
		// An earlier call may have failed. On cpu this one would then not have been made, so that error comes first.
		s.flush(t)
		t.awaited = t.Calls
		panic(retry(func(c *Caller) error { return s.RaiseEarly(c, false) }))
	} else if err != nil {
		panic(err)
	}
}

// roomOf returns the Room of a thread's policy.
func (s *Stream) roomOf(t *thread) int {
	if !t.isTight || !t.InForward || !s.backend.Recomputes {
		return 0
	}
	return max(s.Device.Spare(s.Memory.InStorages-s.Memory.InPasses)/programShare, 1)
}

// MakeRoomForUpload fails unless an array fits beside the others. Reserve may have let its storage pass on trust.
func (s *Stream) MakeRoomForUpload(t hlo.Type) error {
	bytes := s.Memory.SizeOf(t)
	if s.Device.Spare(s.Memory.InStorages) >= 0 && s.Memory.Dropped == 0 || s.drop(bytes, nil) {
		return nil
	}
	// Pending work may hold values that nothing else needs.
	s.Flush()
	s.drop(bytes, nil)
	return s.Device.Reserve(bytes, s.Memory.Held)
}

// drop makes room for some bytes, and reports whether there is enough. It keeps the given values.
func (s *Stream) drop(bytes int, values []*tape.Value) bool {
	r := &s.room
	if lacking := bytes - s.Device.Spare(s.Memory.Held); lacking > 0 {
		defer r.keep(values)()
		r.launches.Drop(lacking, recompute.Limits{IsKept: func(v *tape.Value) bool { return r.kept[v] > 0 }, IsDonated: s.isDonated})
	}
	return bytes <= s.Device.Spare(s.Memory.Held)
}

// keep holds some values where they are, until the function that it returns is called.
func (r *room) keep(values []*tape.Value) func() {
	for _, v := range values {
		v.Retain()
		r.kept[v]++
	}
	return func() {
		for _, v := range values {
			if r.kept[v]--; r.kept[v] == 0 {
				delete(r.kept, v)
			}
			v.Release()
		}
	}
}

func (s *Stream) isDonated(v *tape.Value) bool {
	r := &s.room
	if r.donated == nil && r.planned != nil {
		r.donated = map[*tape.Value]bool{}
		for _, l := range r.planned.Launches {
			for _, d := range l.Program.Donations {
				r.donated[s.work.Values[l.Inputs[d.Input]]] = true
			}
		}
	}
	return r.donated[v]
}

// makeRoomFor drops what a launch needs the memory of, and says why it cannot run whole if that is known. isNew says that its program
// has been built for that.
//
// Only the compiler knows a program's temporaries. So a launch that may not fit waits for it, though that holds the recording lock.
func (s *Stream) makeRoomFor(t *thread, l *outcome.Launch, inputs []*tape.Value) (isNew bool, err error) {
	bytes, spare := 0, s.Device.Spare(s.Memory.Held)
	for _, result := range l.Program.Results {
		bytes += s.Memory.SizeOf(result)
	}
	for _, d := range l.Program.Donations {
		bytes -= s.Memory.SizeOf(l.Program.Inputs[d.Input])
	}
	s.room.launches.Forget(s.Steps.Now())
	if s.room.launches.IsEmpty() || bytes+l.Program.Weight().Bytes <= spare && !l.Recomputes {
		t.isShort = t.isShort || bytes > spare
		return false, nil
	}
	temporaries := 0
	if !l.RunsOnHost() {
		entry, isBuilt, _ := s.backend.Compiler.Get(l.Program)
		defer entry.Release()
		if _, err := entry.Wait(); err != nil {
			return isBuilt, err
		}
		isNew, temporaries = isBuilt, entry.Temporaries()
	}
	if !s.drop(bytes+temporaries+s.backend.Compiler.CodeBytes(), inputs) {
		t.isShort = true
	}
	l.IsTight = true
	return isNew, s.Queue.Refusal(l.Program, s.Memory.Held+bytes, temporaries)
}

// remember notes a launch of a forward pass, so that its results can be dropped.
func (s *Stream) remember(t *thread, l *outcome.Launch, inputs, outputs []*tape.Value) {
	if !t.InForward || !s.backend.Recomputes {
		return
	}
	s.room.work += l.Exact.Weight().Work
	if _, bytes, _ := l.Program.Bytes(); bytes < s.Device.Spare(0)/leastRememberedShare || l.Calls[0] > t.LastForward || l.RunsOnHost() {
		return
	}
	launch := recompute.Launch{Program: l.Program, Numbers: l.Numbers, Inputs: slices.Clone(inputs), Outputs: slices.Clone(outputs), Sites: l.Sites, Calls: l.Calls}
	s.room.launches.Remember(launch, t.LastForward, s.Steps.Now())
}

// restore has those of some values that are dropped computed again, for a call. After an error some are still dropped, and none is lost.
func (s *Stream) restore(t *thread, values []*tape.Value, call tape.Position) error {
	defer s.room.keep(values)()
	for {
		restoring := s.room.launches.Restoring(values)
		if restoring == nil {
			return nil
		}
		if err := s.launchAgain(t, restoring, call); err != nil {
			t.isShort = true
			return err
		}
	}
}

func (s *Stream) launchAgain(t *thread, again *recompute.Launch, call tape.Position) error {
	defer s.room.keep(again.Inputs)()
	if err := s.restore(t, again.Inputs, call); err != nil {
		return err
	}
	l := &outcome.Launch{
		Program: again.Program, Exact: again.Program, Numbers: again.Numbers, Sites: again.Sites, Calls: again.Calls,
		Recomputes: true, NeededBy: call, Note: "it computes again what did not fit",
	}
	if s.backend.Compiler.Target.PinsStarts && !t.isDeterministic {
		l.Program = s.backend.History.Pin(l.Program, l.Numbers, s.Steps.Now())
	}
	s.bindInputs(t, l, again.Inputs)
	isNew, err := s.makeRoomFor(t, l, again.Inputs)
	if err != nil {
		for _, c := range l.Inputs {
			c.Release()
		}
		return err
	}
	s.bindOutputs(l, again.Outputs)
	for _, v := range again.Outputs {
		v.Undrop()
	}
	for _, v := range again.Outputs {
		v.Release()
	}
	_, bytes, _ := l.Program.Bytes()
	s.backend.Counters.recomputedBytes += bytes
	s.room.recomputedBytes, s.room.recomputedWork = s.room.recomputedBytes+bytes, s.room.recomputedWork+l.Program.Weight().Work
	s.submit(t, l, isNew)
	return nil
}

// endPins comes after a backward pass. What the script still holds of the dropped values would keep the old weights beyond the
// optimizer's step. So they are computed again, unless they would take more memory than what they pin.
func (s *Stream) endPins(t *thread) {
	if s.Memory.Dropped > 0 {
		if values, bytes, pinnedBytes := s.room.launches.Dropped(); bytes <= pinnedBytes {
			s.between(t, func() { _ = s.restore(t, values, t.Now().At) })
		}
	}
	s.room.work, s.room.recomputedWork, s.room.recomputedBytes = 0, 0, 0
}

// announceRecomputing tells the user, once the first backward pass that has needed it is over.
func (s *Stream) announceRecomputing() {
	if r := &s.room; r.recomputedBytes > 0 && !s.backend.hasAnnounced && s.own.inBackward && !s.Caller.InBackward {
		s.backend.hasAnnounced = true
		fmt.Fprintf(os.Stderr, "torchtpu: a step did not fit in %s, so %s of its activations were dropped and computed again, "+
			"for about %d%% more work. %s=0 turns that off\n",
			humanize.IBytes(uint64(s.Queue.Limit())), humanize.IBytes(uint64(r.recomputedBytes)), max(100*r.recomputedWork/max(r.work, 1), 1), RecomputeVariable)
	}
}
