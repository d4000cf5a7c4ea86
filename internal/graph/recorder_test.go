package graph

import (
	"fmt"
	"slices"
	"testing"

	"torchtpu-go/internal/hlo"
)

var vector = hlo.Type{DType: hlo.Float32, Dims: []int{4}}

// plus returns a kernel that adds a constant and a run-time number.
func plus(constant int) *Kernel {
	var b KernelBuilder
	return b.Kernel(b.Input(Operand, vector).Add(constant).Add(b.Input(Number, hlo.Type{DType: hlo.Float32})))
}

// recorder keeps what it launches.
type recorder struct {
	Recorder
	launches []*Launch
	batches  []*Batch
}

func newRecorder() *recorder {
	r := &recorder{}
	r.Submit = func(launch *Launch) { r.launches = append(r.launches, launch) }
	r.Issue = func(b *Batch) bool {
		r.batches = append(r.batches, b)
		return true
	}
	return r
}

// flushed returns the last launch so far, if there is one.
func (r *recorder) flushed() *Launch {
	r.Flush()
	if len(r.launches) == 0 {
		return nil
	}
	return r.launches[len(r.launches)-1]
}

// variable holds a value as a storage does.
type variable struct {
	*recorder
	value *Value
}

func newVariable(r *recorder, t hlo.Type) *variable {
	v := &variable{recorder: r}
	v.set(r.Adopt(t))
	return v
}

func (v *variable) set(next *Value) {
	if v.value == nil || next == nil {
		v.Restore(next)
		return
	}
	v.Overwrite(v, v.value, next, Birth{})
	v.value = next
}

func (v *variable) Restore(next *Value) {
	v.Replace(v.value, next)
	v.value = next
}

func (v *variable) Value() *Value { return v.value }

func (v *variable) Bytes() int {
	if v.value == nil {
		return 0
	}
	return v.value.Type.Bytes()
}

func (v *variable) apply(kernel *Kernel, number uint64) {
	v.set(&v.Record(kernel, []*Value{v.value}, []uint64{number})[0])
}

func TestNumbersAreNoPartOfTheKey(t *testing.T) {
	x := newVariable(newRecorder(), vector)
	var launches []*Launch
	for _, numbers := range [][2]uint64{{1, 2}, {3, 3}} {
		x.apply(plus(1), numbers[0])
		x.apply(plus(1), numbers[1])
		launches = append(launches, x.flushed())
	}
	if !slices.Equal(launches[0].Program.Key(), launches[1].Program.Key()) {
		t.Error("the keys differ")
	}
	if want := []byte{3, 0, 0, 0, 3, 0, 0, 0}; !slices.Equal(launches[1].Numbers, want) {
		t.Errorf("equal numbers were packed as %v", launches[1].Numbers)
	}
}

func TestAnInputIsDonatedOnlyIfNothingElseHoldsIt(t *testing.T) {
	for holders, want := range []int{1, 0} {
		x := newVariable(newRecorder(), vector)
		for range holders {
			x.value.Retain()
		}
		x.apply(plus(1), 0)
		x.apply(plus(2), 0)
		launch := x.flushed()
		if got := len(launch.Program.donations); got != want || len(launch.Outputs) != 1 {
			t.Errorf("with %d other holders: %d donations and %d outputs", holders, got, len(launch.Outputs))
		}
	}
}

func TestDeadWorkIsDroppedUnlessItHasACheck(t *testing.T) {
	x := newVariable(newRecorder(), vector)
	x.Record(plus(1), []*Value{x.value}, []uint64{0})
	if x.flushed() != nil || x.value.users != 1 {
		t.Errorf("dead work was launched, or left %d users", x.value.users)
	}
	var b KernelBuilder
	b.Check(Check{Message: "negative"}, b.Input(Operand, vector).Lt(0))
	x.Record(b.Kernel(), []*Value{x.value}, nil)
	if launch := x.flushed(); launch == nil || len(launch.MayFail) != 1 {
		t.Error("a check was dropped")
	}
}

// programsOf records a loop with no reads, and returns how often each distinct program was launched.
func programsOf(period, repeats int) map[string]int {
	x, launched := newVariable(newRecorder(), vector), map[string]int{}
	kernels, kinds := make([]*Kernel, period), make([]OpKind, period)
	for i := range period {
		kernels[i], kinds[i] = plus(i), NewOpKind(fmt.Sprint("op", i*i%11), i%9 == 4, false)
	}
	for i := range period * repeats {
		x.apply(kernels[i%period], 0)
		x.EndOp(kinds[i%period])
		if len(x.nodes) > windowOps {
			panic("pending work is not bounded")
		}
	}
	for _, launch := range x.launches {
		launched[string(launch.Program.Key())]++
	}
	return launched
}

func TestRepeatsSettleIntoFewPrograms(t *testing.T) {
	for _, period := range []int{1, 3, 7, 45, 100, 127, 500} {
		repeats := 2000/period + 4
		few, many := programsOf(period, repeats), programsOf(period, 5*repeats)
		if len(few) == 0 || len(many) != len(few) || len(many) > 2+4*period/minWeight {
			t.Errorf("period %d: %d programs, then %d in a loop five times as long", period, len(few), len(many))
		}
	}
}

func TestNoLayerIsCompiledAgainWithWhatComesBeforeOrAfter(t *testing.T) {
	for _, layerOps := range []int{64, 90, 140} {
		x := newVariable(newRecorder(), vector)
		record := func(name string, ops int) {
			for i := range ops {
				x.apply(plus(i), 0)
				x.EndOp(NewOpKind(fmt.Sprint(name, i), false, false))
			}
		}
		record("embedding", 3)
		for range 5 {
			record("layer", layerOps)
		}
		record("loss", 7)
		x.Flush()
		var sizes []int
		for _, launch := range x.launches {
			sizes = append(sizes, len(launch.Program.Kernels))
		}
		if want := slices.Concat([]int{3}, hlo.Repeat(layerOps, 5), []int{7}); !slices.Equal(sizes, want) {
			t.Errorf("the programs have %v kernels, not %v", sizes, want)
		}
	}
}

func TestMemoryHeldOnlyByPendingWorkForcesACut(t *testing.T) {
	large := hlo.Type{DType: hlo.Float32, Dims: []int{maxHeldBytes / 4 / 3}}
	var b KernelBuilder
	sum := b.Kernel(b.Input(Operand, large).Sum(0))
	r := newRecorder()
	for i := range 4 {
		x := newVariable(r, large)
		r.Record(sum, []*Value{x.value}, nil)[0].Retain()
		x.set(nil)
		r.EndOp(NewOpKind("sum", false, false))
		if cut := len(r.launches) > 0; cut != (i == 3) {
			t.Errorf("after freeing %d thirds of the bound, cut is %v", i+1, cut)
		}
	}
}

type panickingShaper struct{}

func (panickingShaper) Shape(*Program, []*Value) Shape { panic("broken") }

func TestAPanicWhileShapingLeavesTheRecorderWhole(t *testing.T) {
	x := newVariable(newRecorder(), vector)
	for _, shaper := range []Shaper{panickingShaper{}, nil} {
		x.Shaper = shaper
		x.apply(plus(1), 0)
		x.apply(plus(2), 0)
		launch := x.flushed()
		if (launch.Failure != nil) != (shaper != nil) || len(launch.Program.Kernels) != 2 || x.value.cell != launch.Outputs[0] {
			t.Errorf("the launch has %d steps, and the failure %v", len(launch.Program.Kernels), launch.Failure)
		}
		if x.value.users != 1 || x.value.ref != 0 || len(x.nodes) != 0 || x.Memory.Held != vector.Bytes() {
			t.Errorf("%d users, %d nodes and %d bytes are left", x.value.users, len(x.nodes), x.Memory.Held)
		}
	}
}

func TestTheRolesOfParametersArePartOfTheKey(t *testing.T) {
	difference := func(left, right Role) *Kernel {
		var b KernelBuilder
		return b.Kernel(b.Input(left, hlo.Type{DType: hlo.Float32}).Sub(b.Input(right, hlo.Type{DType: hlo.Float32})))
	}
	if !difference(Operand, Number).Equal(difference(Operand, Number)) || difference(Operand, Number).Equal(difference(Number, Operand)) {
		t.Error("the key does not follow the roles")
	}
}
