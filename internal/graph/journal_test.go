package graph

import (
	"testing"
)

// call is apply as a whole op.
func (v *variable) call(kernel *Kernel, number uint64) {
	v.apply(kernel, number)
	v.EndOp(OpKind{})
}

// ended ends every batch as a device would, and returns the thread's error.
func (r *recorder) ended() error {
	for _, b := range r.batches {
		b.End()
		b.MarkJudged()
	}
	r.batches = nil
	r.Settle()
	return r.TakeError()
}

// check records a call with a check that the host cannot settle.
func (v *variable) check() {
	var b KernelBuilder
	b.Check(Check{Message: "negative"}, b.Input(Operand, vector).Lt(0))
	v.Record(b.Kernel(), []*Value{v.value}, nil)
	v.EndOp(OpKind{})
}

func TestWhatIsOverwrittenAfterACheckInDoubtIsKeptUntilItsVerdict(t *testing.T) {
	for verdict := range byte(2) {
		x := newVariable(newRecorder(), vector)
		x.call(plus(1), 0)
		x.check()
		earlier := x.value
		x.call(plus(2), 0)
		checked := x.flushed()
		x.call(plus(3), 0)
		last := x.value
		if later := x.flushed(); !later.Program.Donates() || x.Memory.Held != 2*vector.Bytes() {
			t.Errorf("%d bytes are held, though only the first write needs its old value", x.Memory.Held)
		}
		checked.Judge([]byte{verdict})
		want := []*Value{last, earlier}[verdict]
		if err := x.ended(); (err != nil) != (verdict != 0) || x.value != want || x.Memory.Held != vector.Bytes() {
			t.Errorf("verdict %d: got %v and the value of call %d, in %d bytes", verdict, err, x.value.made.at, x.Memory.Held)
		}
		if x.call(plus(1), 0); !x.flushed().Program.Donates() {
			t.Errorf("verdict %d: the next write is not in place", verdict)
		}
	}
}

func TestAStepIsHeldBackAndDonatesUnlessSomethingWaitsForIt(t *testing.T) {
	for _, isRead := range []bool{false, true} {
		r := newRecorder()
		x, y := newVariable(r, vector), newVariable(r, vector)
		first := x.value
		r.BeginStep(7)
		for _, v := range []*variable{x, y} {
			v.call(plus(1), 0)
			r.Flush()
		}
		if len(r.batches) != 0 {
			t.Fatal("a part of the step was issued")
		}
		if isRead {
			r.FlushFor(x.value)
		}
		r.AbandonStep()
		if len(r.batches) != 1 || r.launches[0].Program.Donates() == isRead {
			t.Errorf("read %v: %d batches, with the donations %v", isRead, len(r.batches), r.launches[0].Program.donations)
		}
		if raised, _ := r.ended().(*Raised); raised == nil || raised.FirstStep != 7 || x.value != first || r.Memory.Held != 2*vector.Bytes() {
			t.Errorf("read %v: got %+v, and %d bytes", isRead, raised, r.Memory.Held)
		}
	}
}

func TestAJournalForgetsTheCallsThatStand(t *testing.T) {
	x := newVariable(newRecorder(), vector)
	for step := range 100 {
		x.Enter(Caller{Thread: step})
		x.BeginStep(1 + step)
		x.call(plus(1), 0)
		x.Flush()
		x.EndStep()
		if err := x.ended(); err != nil || x.OldestStep() != 0 {
			t.Fatalf("got %v, with step %d still open", err, x.OldestStep())
		}
	}
	if len(x.journals) != 1 || !x.journal.isBlank() {
		t.Errorf("%d journals are left, and this one is %+v", len(x.journals), x.journal)
	}
}
